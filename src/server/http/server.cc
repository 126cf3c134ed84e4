#include "server/http/server.h"

#include <algorithm>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/steady_timer.hpp>
#include <limits>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/format.h"
#include "base/log.h"
#include "server/http/connection.h"

namespace plait::http {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using ErrorCode = boost::system::error_code;

// One would carry the load. With two, a huge reply that is being rendered stalls no other.
constexpr int kIoThreads = 2;
// More than the cores need, since a worker sleeps while its request's grammar is compiled.
constexpr int kWorkerThreads = 16;

}  // namespace

class Server::Listener {
 public:
  explicit Listener(const ServerOptions& options)
      : shared_{.options = options}, acceptor_(shared_.io), retry_(shared_.io) {
    if (!options.certificate_file.empty() || !options.key_file.empty()) {
      shared_.tls.emplace(options.certificate_file, options.key_file);
    }
    ErrorCode error;
    const auto found = tcp::resolver(shared_.io)
                           .resolve(options.host, std::to_string(options.port),
                                    tcp::resolver::passive | tcp::resolver::numeric_service, error);
    if (error || found.empty()) fail(error);
    // A name such as localhost has both kinds of address, and every client can reach IPv4.
    const auto v4 = std::ranges::find_if(
        found, [](const auto& entry) { return entry.endpoint().address().is_v4(); });
    const tcp::endpoint wanted = (v4 == found.end() ? found.begin() : v4)->endpoint();
    if (acceptor_.open(wanted.protocol(), error) ||
        acceptor_.set_option(tcp::acceptor::reuse_address(true), error) ||
        acceptor_.bind(wanted, error)) {
      fail(error);
    }
    endpoint_ = acceptor_.local_endpoint();
  }

  ~Listener() {
    shared_.workers.stop();
    shared_.io.stop();
    threads_.clear();
  }

  void start(Service& service) {
    shared_.service = &service;
    ErrorCode error;
    // The kernel cuts this down to net.core.somaxconn. Our headers' SOMAXCONN is only 128, and
    // clients beyond the backlog wait for seconds or are reset.
    if (acceptor_.listen(std::numeric_limits<int>::max(), error)) fail(error);
    accept();
    run(shared_.io, kIoThreads);
    run(shared_.workers, kWorkerThreads);
  }

  const tcp::endpoint& endpoint() const { return endpoint_; }
  bool has_tls() const { return shared_.tls.has_value(); }
  int in_flight() const { return shared_.in_flight; }

 private:
  [[noreturn]] void fail(ErrorCode error) const {
    const bool port_at_fault =
        error == asio::error::address_in_use || error == asio::error::access_denied;
    throw ConfigError(str(
        "Cannot listen on {} port {}: {}. {}", shared_.options.host, shared_.options.port,
        error.message(),
        port_at_fault ? "Choose another with --port." : "Give --host an address of this machine."));
  }

  void run(asio::io_context& context, int threads) {
    for (int i = 0; i < threads; ++i) {
      threads_.emplace_back([&context] {
        const auto busy = asio::make_work_guard(context);
        context.run();
      });
    }
  }

  void accept() {
    acceptor_.async_accept(asio::make_strand(shared_.io), [this](ErrorCode error, Socket socket) {
      if (error) {  // Usually no file descriptors are left, until some client leaves.
        log_warning("Cannot accept a connection: {}.", error.message());
        retry_.expires_after(std::chrono::milliseconds(250));
        retry_.async_wait([this](ErrorCode) { accept(); });
        return;
      }
      start_connection(std::move(socket), shared_);
      accept();
    });
  }

  Shared shared_;
  tcp::acceptor acceptor_;
  asio::steady_timer retry_;
  tcp::endpoint endpoint_;
  std::vector<std::jthread> threads_;
};

Server::Server(const ServerOptions& options) : listener_(std::make_unique<Listener>(options)) {}

Server::~Server() = default;

std::string Server::url() const {
  const asio::ip::address address = listener_->endpoint().address();
  const std::string host = address.is_v6() ? str("[{}]", address.to_string()) : address.to_string();
  return str("{}://{}:{}", listener_->has_tls() ? "https" : "http", host, port());
}

bool Server::is_loopback() const { return listener_->endpoint().address().is_loopback(); }

int Server::port() const { return listener_->endpoint().port(); }

void Server::start(Service& service) { listener_->start(service); }

int Server::requests_in_flight() const { return listener_->in_flight(); }

void Server::stop() { listener_.reset(); }

}  // namespace plait::http
