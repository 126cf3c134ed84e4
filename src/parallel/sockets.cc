#include "parallel/sockets.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <limits>
#include <thread>

#include "base/error.h"
#include "base/format.h"

namespace plait {
namespace {

using namespace std::chrono_literals;
using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

bool readable(const Descriptor& socket, std::chrono::milliseconds patience) {
  pollfd watched{.fd = socket.get(), .events = POLLIN};
  return poll(&watched, 1, static_cast<int>(patience.count())) > 0;
}

void turn_on(const Descriptor& socket, int level, int option) {
  const int on = 1;
  setsockopt(socket.get(), level, option, &on, sizeof(on));
}

// A message is its length in eight bytes, and then itself.
class SocketWire final : public Wire {
 public:
  explicit SocketWire(Descriptor socket) : socket_(std::move(socket)) {
    turn_on(socket_, IPPROTO_TCP, TCP_NODELAY);
  }

  void send(std::span<const std::byte> message) override {
    const uint64_t length = message.size();
    std::vector<std::byte> framed(sizeof(length) + length);
    std::memcpy(framed.data(), &length, sizeof(length));
    std::ranges::copy(message, framed.begin() + sizeof(length));
    for (std::span left(framed); !left.empty();) {
      left = left.subspan(moved(::send(socket_.get(), left.data(), left.size(), MSG_NOSIGNAL)));
    }
  }

  std::optional<std::vector<std::byte>> receive(std::chrono::milliseconds patience) override {
    std::array<std::byte, size_t{64} << 10> buffer;
    for (;;) {
      if (auto message = take_message()) return message;
      if (!readable(socket_, patience)) return std::nullopt;
      const size_t count = moved(::recv(socket_.get(), buffer.data(), buffer.size(), 0));
      pending_.insert(pending_.end(), buffer.data(), buffer.data() + count);
    }
  }

 private:
  static constexpr uint64_t kMostBytes = uint64_t{1} << 32;

  static size_t moved(ssize_t result) {
    if (result > 0) return result;
    if (result < 0 && errno == EINTR) return 0;
    throw Error("its connection has closed");
  }

  std::optional<std::vector<std::byte>> take_message() {
    uint64_t length = 0;
    if (pending_.size() < sizeof(length)) return std::nullopt;
    std::memcpy(&length, pending_.data(), sizeof(length));
    if (length > kMostBytes) throw Error("it does not speak as a rank does");
    if (pending_.size() < sizeof(length) + length) return std::nullopt;
    const auto first = pending_.begin() + sizeof(length);
    const auto end = first + static_cast<ptrdiff_t>(length);
    std::vector<std::byte> message(first, end);
    pending_.erase(pending_.begin(), end);
    return message;
  }

  Descriptor socket_;
  std::vector<std::byte> pending_;
};

Addresses resolve(const std::string& host, int port) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    throw ConfigError(str("--master-addr {} cannot be resolved: {}. Give an address of node 0.",
                          host, gai_strerror(status)));
  }
  return {found, freeaddrinfo};
}

Descriptor open_socket(const addrinfo& address) {
  return Descriptor(::socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
}

}  // namespace

std::unique_ptr<Wire> make_wire(Descriptor socket) {
  return std::make_unique<SocketWire>(std::move(socket));
}

Listener::Listener(const std::string& host, int port) {
  const Addresses address = resolve(host, port);
  socket_ = open_socket(*address);
  turn_on(socket_, SOL_SOCKET, SO_REUSEADDR);
  if (::bind(socket_.get(), address->ai_addr, address->ai_addrlen) != 0 ||
      ::listen(socket_.get(), std::numeric_limits<int>::max()) != 0) {
    throw ConfigError(
        str("Cannot wait for the other nodes on {} port {}: {}. Give an address of this host with "
            "--master-addr, and a free --master-port.",
            host, port, std::strerror(errno)));
  }
}

int Listener::port() const {
  sockaddr_in6 address{};  // Both families keep the port in one place.
  socklen_t size = sizeof(address);
  getsockname(socket_.get(), reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

std::unique_ptr<Wire> Listener::accept(std::chrono::milliseconds patience) const {
  if (!readable(socket_, patience)) return nullptr;
  Descriptor socket(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC));
  return socket.get() < 0 ? nullptr : make_wire(std::move(socket));
}

std::unique_ptr<Wire> dial(const std::string& host, int port, std::chrono::seconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  const Addresses addresses = resolve(host, port);
  int reason = 0;
  do {
    for (const addrinfo* address = addresses.get(); address != nullptr;
         address = address->ai_next) {
      Descriptor socket = open_socket(*address);
      if (::connect(socket.get(), address->ai_addr, address->ai_addrlen) == 0)
        return make_wire(std::move(socket));
      reason = errno;
    }
    std::this_thread::sleep_for(200ms);
  } while (std::chrono::steady_clock::now() < deadline);
  throw ConfigError(
      str("Node 0 has not answered on {} port {} for {} s: {}. Start it, with the same "
          "--master-addr and --master-port.",
          host, port, patience.count(), std::strerror(reason)));
}

}  // namespace plait
