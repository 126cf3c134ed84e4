// The one file that includes Asio and Beast, which are slow to compile.
#include "server/http/server.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/strand.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/status.hpp>
#include <boost/beast/http/string_body.hpp>
#include <cctype>
#include <optional>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/format.h"
#include "base/log.h"

namespace plait::http {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast::http;
using asio::ip::tcp;
using Clock = std::chrono::steady_clock;
using ErrorCode = boost::system::error_code;
using Strand = asio::strand<asio::io_context::executor_type>;
using Socket = tcp::socket::rebind_executor<Strand>::other;
using Timer = asio::steady_timer::rebind_executor<Strand>::other;

// One would carry the load. With two, a huge reply that is being rendered stalls no other.
constexpr int kIoThreads = 2;
constexpr uint32_t kMaxHeaderBytes = 64 << 10;

// What the connections of a server share. Members are destroyed last to first, and queued work
// holds connections, whose sockets belong to `io`.
struct Shared {
  ServerOptions options;
  Service* service = nullptr;
  std::atomic<int> in_flight = 0;
  asio::io_context io;
  asio::io_context workers;
};

Response failure_of(Service& service, const std::exception& error) {
  log_error("A request failed: {}", error.what());
  return service.failure(500, error.what());
}

// One client. A read is pending at all times, which is how a disconnect is seen at once, even while
// nothing is being written. Everything but `respond` runs on the connection's strand.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Socket socket, Shared& shared)
      : socket_(std::move(socket)),
        timer_(socket_.get_executor()),
        comment_timer_(socket_.get_executor()),
        shared_(shared) {}

  void start() {
    ErrorCode ignored;
    std::ignore = socket_.set_option(tcp::no_delay(true), ignored);
    read();
    watch_idleness();
  }

 private:
  enum class State : uint8_t {
    kReading,
    kHandling,
    kResponding,
    // Our side is shut. Closing with input unread would reset the connection, and the client might
    // lose the last response.
    kLingering,
    kClosed,
  };

  void read() {
    socket_.async_read_some(asio::buffer(incoming_),
                            [self = shared_from_this()](ErrorCode error, size_t bytes) {
                              error ? self->close() : self->on_read(bytes);
                            });
  }

  void on_read(size_t bytes) {
    if (state_ == State::kClosed) return;
    if (keep_alive_ || state_ == State::kReading) input_.append(incoming_.data(), bytes);
    if (state_ == State::kReading) {
      last_progress_ = Clock::now();
      parse();
    }
    if (input_.size() > shared_.options.max_body_bytes + kMaxHeaderBytes) return close();
    read();
  }

  void parse() {
    if (!parser_) {
      parser_.emplace();
      parser_->header_limit(kMaxHeaderBytes);
      parser_->body_limit(shared_.options.max_body_bytes);
      parser_->eager(true);
    }
    const bool had_header = parser_->is_header_done();
    while (!input_.empty() && !parser_->is_done()) {
      ErrorCode error;
      input_.erase(0, parser_->put(asio::buffer(input_), error));
      if (error == beast::error::need_more) break;
      if (error) return reject(error);
    }
    if (parser_->is_done()) return dispatch();
    if (!had_header && parser_->is_header_done() &&
        boost::beast::iequals(parser_->get()[beast::field::expect], "100-continue")) {
      output_ += "HTTP/1.1 100 Continue\r\n\r\n";
      flush();
    }
  }

  void reject(ErrorCode error) {
    begin_exchange();
    keep_alive_ = false;
    Service& service = *shared_.service;
    if (error == beast::error::body_limit) {
      return begin_response(service.failure(
          413, str("The request's body is over the limit of {}. Send less in each request.",
                   format_bytes(shared_.options.max_body_bytes))));
    }
    begin_response(service.failure(error == beast::error::header_limit ? 431 : 400,
                                   str("The request is not valid HTTP: {}.", error.message())));
  }

  void dispatch() {
    auto message = parser_->release();
    begin_exchange();
    // An HTTP/1.0 client knows no chunks: the connection's end marks the end of a stream.
    chunked_ = message.version() >= 11;
    keep_alive_ = chunked_ && message.keep_alive();
    head_only_ = message.method() == beast::verb::head;

    const std::string_view target = message.target();
    Request request{.method = head_only_ ? "GET" : std::string(message.method_string()),
                    .path = std::string(target.substr(0, target.find('?'))),
                    .body = std::move(message.body())};
    for (const auto& field : message) {
      std::string name(field.name_string());
      for (char& c : name) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
      request.headers.emplace_back(std::move(name), field.value());
    }
    // The caller's thread never holds the connection, so it can never be the one to destroy it.
    request.wake = [strand = socket_.get_executor(), weak = weak_from_this()] {
      asio::post(strand, [weak] {
        if (const auto self = weak.lock()) self->pump();
      });
    };

    asio::io_context& pool = request.method == "GET" ? shared_.io : shared_.workers;
    asio::post(pool, [self = shared_from_this(), request = std::move(request)] {
      self->respond(request);
    });
  }

  void respond(const Request& request) {
    Response response;
    try {
      response = shared_.service->handle(request);
    } catch (const std::exception& error) {
      response = failure_of(*shared_.service, error);
    }
    asio::post(socket_.get_executor(),
               [self = shared_from_this(), response = std::move(response)]() mutable {
                 self->begin_response(std::move(response));
               });
  }

  void begin_exchange() {
    parser_.reset();
    state_ = State::kHandling;
    head_only_ = head_sent_ = produced_all_ = false;
    ++shared_.in_flight;
  }

  void begin_response(Response response) {
    if (state_ != State::kHandling) return;
    state_ = State::kResponding;
    response_ = std::move(response);
    pump();
    if (shared_.options.keep_alive_seconds > 0) watch_silence();
  }

  void watch_silence() {
    if (state_ != State::kResponding || !response_.streamed) return;
    const std::chrono::duration<double> interval(shared_.options.keep_alive_seconds);
    comment_timer_.expires_after(std::chrono::duration_cast<Clock::duration>(interval));
    comment_timer_.async_wait(
        [self = shared_from_this(), before = last_progress_](ErrorCode cancelled) {
          if (cancelled || self->state_ != State::kResponding) return;
          if (self->last_progress_ == before && self->sending_.empty() && !self->produced_all_) {
            self->response_.body = ": keep-alive\n\n";
            self->pump();
          }
          self->watch_silence();
        });
  }

  // Moves what the producer has ready to the socket.
  void pump() {
    if (state_ != State::kResponding || !sending_.empty()) return;
    if (produced_all_) return end_exchange();
    try {
      produced_all_ = !response_.producer || response_.producer->produce(response_);
    } catch (const std::exception& error) {
      response_ = failure_of(*shared_.service, error);
      if (head_sent_) return close();
      produced_all_ = true;
    }
    if (!response_.streamed && !produced_all_) return;

    if (!head_sent_) append_head();
    if (!head_only_) append_body();
    response_.body.clear();
    if (output_.empty() && produced_all_) return end_exchange();
    flush();
  }

  void append_head() {
    const auto status = beast::int_to_status(static_cast<unsigned>(response_.status));
    output_ += str("HTTP/1.1 {} {}\r\n", response_.status,
                   std::string_view(beast::obsolete_reason(status)));
    Headers& headers = response_.headers;
    if (response_.streamed || !response_.body.empty()) {
      headers.emplace_back("Content-Type", response_.content_type);
    }
    if (!response_.streamed) {
      headers.emplace_back("Content-Length", std::to_string(response_.body.size()));
    } else if (chunked_) {
      headers.emplace_back("Transfer-Encoding", "chunked");
    }
    if (!keep_alive_) headers.emplace_back("Connection", "close");
    for (const auto& [name, value] : headers) output_ += str("{}: {}\r\n", name, value);
    output_ += "\r\n";
    head_sent_ = true;
  }

  void append_body() {
    const std::string& body = response_.body;
    if (!response_.streamed || !chunked_) {
      output_ += body;
      return;
    }
    if (!body.empty()) output_.append(str("{:x}\r\n", body.size())).append(body).append("\r\n");
    if (produced_all_) output_ += "0\r\n\r\n";
  }

  void flush() {
    if (output_.empty() || !sending_.empty()) return;
    sending_.swap(output_);
    last_progress_ = Clock::now();
    asio::async_write(socket_, asio::buffer(sending_),
                      [self = shared_from_this()](ErrorCode error, size_t) {
                        self->sending_.clear();
                        error ? self->close() : self->pump();
                      });
  }

  void end_exchange() {
    --shared_.in_flight;
    comment_timer_.cancel();
    response_ = {};
    last_progress_ = Clock::now();
    state_ = keep_alive_ ? State::kReading : State::kLingering;
    if (keep_alive_) return parse();
    ErrorCode ignored;
    std::ignore = socket_.shutdown(tcp::socket::shutdown_send, ignored);
  }

  // Checks now and then, which is cheaper than setting a timer for each write.
  void watch_idleness() {
    timer_.expires_after(shared_.options.idle_timeout / 4);
    timer_.async_wait([self = shared_from_this()](ErrorCode) {
      if (self->state_ == State::kClosed) return;
      const bool clients_turn = !self->in_exchange() || !self->sending_.empty();
      const bool idle = Clock::now() - self->last_progress_ > self->shared_.options.idle_timeout;
      if (clients_turn && idle) return self->close();
      self->watch_idleness();
    });
  }

  void close() {
    if (in_exchange()) --shared_.in_flight;
    state_ = State::kClosed;
    response_ = {};
    ErrorCode ignored;
    std::ignore = socket_.close(ignored);
    timer_.cancel();
    comment_timer_.cancel();
  }

  bool in_exchange() const { return state_ == State::kHandling || state_ == State::kResponding; }

  Socket socket_;
  Timer timer_;
  Timer comment_timer_;
  Shared& shared_;
  State state_ = State::kReading;
  Clock::time_point last_progress_ = Clock::now();

  std::array<char, 16 << 10> incoming_{};
  std::string input_;  // Received, and not yet parsed.
  std::optional<beast::request_parser<beast::string_body>> parser_;

  Response response_;
  bool keep_alive_ = true;
  bool chunked_ = true;
  bool head_only_ = false;
  bool head_sent_ = false;
  bool produced_all_ = false;
  std::string output_;   // Waits for the write in progress.
  std::string sending_;  // The write in progress.
};

}  // namespace

class Server::Listener {
 public:
  explicit Listener(const ServerOptions& options)
      : shared_{.options = options}, acceptor_(shared_.io), retry_(shared_.io) {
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
    if (acceptor_.listen(tcp::socket::max_listen_connections, error)) fail(error);
    accept();
    run(shared_.io, kIoThreads);
    run(shared_.workers, std::clamp(static_cast<int>(std::thread::hardware_concurrency()), 2, 8));
  }

  const tcp::endpoint& endpoint() const { return endpoint_; }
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
      const Strand strand = socket.get_executor();
      asio::post(strand, [connection = std::make_shared<Connection>(std::move(socket), shared_)] {
        connection->start();
      });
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
  return address.is_v6() ? str("http://[{}]:{}", address.to_string(), port())
                         : str("http://{}:{}", address.to_string(), port());
}

int Server::port() const { return listener_->endpoint().port(); }

void Server::start(Service& service) { listener_->start(service); }

int Server::requests_in_flight() const { return listener_->in_flight(); }

void Server::stop() { listener_.reset(); }

}  // namespace plait::http
