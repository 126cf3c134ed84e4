#include "hub/http.h"

#include <curl/curl.h>
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <chrono>
#include <exception>
#include <memory>
#include <thread>

#include "base/format.h"
#include "base/log.h"
#include "hub/headers.h"

namespace plait::hub {
namespace {

constexpr int kMaxRedirects = 20;
constexpr int kMaxWaitS = 600;           // The hub counts requests in windows of five minutes.
constexpr int kMaxTimeoutS = 24 * 3600;  // libcurl rejects much larger ones.

// libcurl is opened on first use, since a cached model or a folder needs no network.
struct Curl {
  static const Curl& instance() {
    static const Curl kCurl;
    return kCurl;
  }

  Curl() { load<decltype(curl_global_init)>("curl_global_init")(CURL_GLOBAL_DEFAULT); }

  static void* open() {
    for (const char* name : {"libcurl.so.4", "libcurl-gnutls.so.4"}) {
      if (void* handle = dlopen(name, RTLD_NOW | RTLD_LOCAL)) return handle;
    }
    throw Error("libcurl.so.4 is missing; install the system's libcurl package");
  }

  template <typename Function>
  Function* load(const char* name) const {
    void* symbol = dlsym(library, name);
    if (symbol == nullptr) throw Error(str("libcurl has no {}; install a newer one", name));
    return reinterpret_cast<Function*>(symbol);
  }

  void* library = open();
  decltype(curl_easy_init)* init = load<decltype(curl_easy_init)>("curl_easy_init");
  decltype(curl_easy_setopt)* set = load<decltype(curl_easy_setopt)>("curl_easy_setopt");
  decltype(curl_easy_perform)* perform = load<decltype(curl_easy_perform)>("curl_easy_perform");
  decltype(curl_easy_getinfo)* info = load<decltype(curl_easy_getinfo)>("curl_easy_getinfo");
  decltype(curl_easy_cleanup)* cleanup = load<decltype(curl_easy_cleanup)>("curl_easy_cleanup");
};

// A libcurl from the build's own prefix would not know where this distribution keeps them.
std::string system_certificates() {
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    std::error_code ignored;
    if (std::filesystem::exists(path, ignored)) return path;
  }
  return {};
}

// One request and its answer, without redirects.
class Exchange {
 public:
  Exchange(const std::string& url, const Get& request, const HubSettings& settings)
      : origin_(origin_of(url)), request_(request), handle_(curl_.init(), curl_.cleanup) {
    if (!handle_) throw Error("libcurl cannot start a transfer");
    const bool secure = origin_.starts_with("https://");
    if (!secure && !origin_.starts_with("http://")) throw Error(str("{} is not HTTP", origin_));
    const std::string& proxy = secure ? settings.https_proxy : settings.http_proxy;
    set(CURLOPT_URL, url.c_str());
    set(CURLOPT_PROXY, proxy.c_str());
    set(CURLOPT_NOPROXY, settings.no_proxy.c_str());
    set(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    trust(settings, proxy.starts_with("https://"));
    if (!settings.token.empty() && gets_token(url, settings.endpoint)) {
      set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      set(CURLOPT_XOAUTH2_BEARER, settings.token.c_str());
    }
    if (request.first_byte > 0 || request.last_byte) {
      const std::string last = request.last_byte ? std::to_string(*request.last_byte) : "";
      set(CURLOPT_RANGE, str("{}-{}", request.first_byte, last).c_str());
    }
    const long timeout_s = std::min(request.timeout_s, kMaxTimeoutS);
    set(CURLOPT_CONNECTTIMEOUT, timeout_s);
    set(CURLOPT_LOW_SPEED_TIME, timeout_s);
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_USERAGENT, "plait");
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_BUFFERSIZE, 512L * 1024);
    set(CURLOPT_ERRORBUFFER, error_text_.data());
    set(CURLOPT_HEADERFUNCTION, receive<&Exchange::on_header>);
    set(CURLOPT_HEADERDATA, this);
    set(CURLOPT_WRITEFUNCTION, receive<&Exchange::on_body>);
    set(CURLOPT_WRITEDATA, this);
    set(CURLOPT_XFERINFOFUNCTION, should_stop);
    set(CURLOPT_XFERINFODATA, this);
    set(CURLOPT_NOPROGRESS, 0L);
    set(CURLOPT_NOBODY, request.on_headers ? 1L : 0L);
  }

  // Returns where the answer redirects to, if it does.
  std::string run() {
    const CURLcode code = curl_.perform(handle_.get());
    if (thrown_) std::rethrow_exception(thrown_);
    if (code != CURLE_OK) fail(code);
    char* redirect = nullptr;
    curl_.info(handle_.get(), CURLINFO_REDIRECT_URL, &redirect);
    if (redirect != nullptr) return redirect;
    if (succeeded()) return {};
    const std::string reason(headers_["x-error-message"]);
    const std::string message =
        str("{} answered HTTP {}{}", origin_, status(), reason.empty() ? "" : " (" + reason + ")");
    if (status() < 500 && status() != 408 && status() != 429) {
      throw StatusError(message, status(), headers_["x-error-code"]);
    }
    const std::optional<int> wait_s = headers_.wait_s();
    if (wait_s)
      throw ThrottledError(str("{}, and asks for a wait of {} s", message, *wait_s), wait_s);
    if (status() == 429) throw ThrottledError(message, std::nullopt);
    throw TransientError(message);
  }

  const Headers& headers() const { return headers_; }

 private:
  template <typename T>
  void set(CURLoption option, T value) {
    if (curl_.set(handle_.get(), option, value) != CURLE_OK) {
      throw Error(str("libcurl refuses option {}; install a newer one", static_cast<int>(option)));
    }
  }

  void trust(const HubSettings& settings, bool secure_proxy) {
    const std::string file =
        settings.ca_file.empty() ? system_certificates() : settings.ca_file.string();
    if (!file.empty()) set(CURLOPT_CAINFO, file.c_str());
    if (!file.empty() && secure_proxy) set(CURLOPT_PROXY_CAINFO, file.c_str());
    if (settings.ca_dir.empty()) return;
    set(CURLOPT_CAPATH, settings.ca_dir.c_str());
    if (secure_proxy) set(CURLOPT_PROXY_CAPATH, settings.ca_dir.c_str());
  }

  int status() const {
    long status = 0;
    curl_.info(handle_.get(), CURLINFO_RESPONSE_CODE, &status);
    return static_cast<int>(status);
  }

  bool succeeded() const { return status() == 200 || status() == 206; }

  [[noreturn]] void fail(CURLcode code) const {
    const std::string message = str("{}: {}", origin_, error_text_.data());
    if (code == CURLE_SSL_CACERT_BADFILE && system_certificates().empty()) {
      throw Error(message + "; this system has no CA certificates, so install ca-certificates");
    }
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
      throw Error(message + "; if your network has its own authority, name it in SSL_CERT_FILE");
    }
    if (code == CURLE_ABORTED_BY_CALLBACK || code == CURLE_URL_MALFORMAT) throw Error(message);
    throw TransientError(message);
  }

  // An exception must not unwind through libcurl.
  template <void (Exchange::*Handler)(std::string_view)>
  static size_t receive(char* bytes, size_t /*one*/, size_t count, void* self) {
    auto& exchange = *static_cast<Exchange*>(self);
    try {
      (exchange.*Handler)({bytes, count});
      return count;
    } catch (...) {
      exchange.thrown_ = std::current_exception();
      return 0;
    }
  }

  static int should_stop(void* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    const std::atomic<bool>* stop = static_cast<Exchange*>(self)->request_.stop;
    return stop != nullptr && *stop ? 1 : 0;
  }

  void on_header(std::string_view line) { headers_.add(line); }

  void on_body(std::string_view bytes) {
    if (!succeeded()) return;
    uint64_t first = 0;
    const std::string_view range = headers_["content-range"];  // "bytes FIRST-LAST/SIZE"
    if (status() == 206) std::from_chars(range.begin() + (range.find(' ') + 1), range.end(), first);
    request_.on_body(first + received_, bytes);
    received_ += bytes.size();
  }

  const Curl& curl_ = Curl::instance();
  std::string origin_;
  const Get& request_;
  std::array<char, CURL_ERROR_SIZE> error_text_{};
  Headers headers_;
  uint64_t received_ = 0;
  std::exception_ptr thrown_;
  std::unique_ptr<CURL, void (*)(CURL*)> handle_;
};

}  // namespace

// Redirects are followed here, not by libcurl, so that each hop gets its own proxy and token.
std::string get(const Get& request, const HubSettings& settings) {
  std::string url = request.url;
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    Exchange exchange(url, request, settings);
    std::string redirect = exchange.run();
    if (request.on_headers) request.on_headers(exchange.headers());
    if (redirect.empty()) return exchange.headers().next_page(url);
    url = std::move(redirect);
  }
  throw Error(str("{} redirects in a circle", origin_of(request.url)));
}

std::string url_encode(std::string_view text, std::string_view keep) {
  std::string out;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool plain = std::isalnum(byte) != 0 || c == '-' || c == '.' || c == '_' || c == '~' ||
                       keep.find(c) != std::string_view::npos;
    out += plain ? std::string(1, c) : str("%{:02X}", byte);
  }
  return out;
}

bool back_off(const TransientError& error, int failures, const HubSettings& settings,
              const std::atomic<bool>* stop) {
  using Clock = std::chrono::steady_clock;
  std::chrono::milliseconds wait(settings.retry_delay_ms << (failures - 1));
  if (const auto* busy = dynamic_cast<const ThrottledError*>(&error); busy && busy->wait_s()) {
    if (*busy->wait_s() > kMaxWaitS) return false;
    wait += std::chrono::seconds(*busy->wait_s());
    log_warning("{}. Trying again then.", error.what());
  }
  const auto stopped = [&] { return stop != nullptr && *stop; };
  for (const auto end = Clock::now() + wait; Clock::now() < end && !stopped();) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return !stopped();
}

}  // namespace plait::hub
