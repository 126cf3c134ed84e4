// HTTP GET through libcurl, with the user's token, proxy and certificates.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"
#include "hub/headers.h"
#include "hub/hub.h"

namespace plait::hub {

// A failure that may pass: a broken connection, a time-out, an overloaded server.
class TransientError : public Error {
 public:
  using Error::Error;
};

// The server has had too many requests, or says when to come back.
class ThrottledError : public TransientError {
 public:
  ThrottledError(const std::string& message, std::optional<int> wait_s)
      : TransientError(message), wait_s_(wait_s) {}

  std::optional<int> wait_s() const { return wait_s_; }

 private:
  std::optional<int> wait_s_;
};

// The server's final answer was a refusal.
class StatusError : public Error {
 public:
  StatusError(const std::string& message, int status, std::string_view code)
      : Error(message), status_(status), code_(code) {}

  int status() const { return status_; }
  // The hub's own name for the cause, such as GatedRepo, or empty.
  const std::string& code() const { return code_; }

 private:
  int status_;
  std::string code_;
};

struct Get {
  std::string url;
  uint64_t first_byte = 0;  // Asks for the rest from here, which a server is free to ignore.
  std::optional<uint64_t> last_byte;  // Of that rest.
  int timeout_s = 0;                  // For connecting, and for any silence afterwards.
  const std::atomic<bool>* stop = nullptr;
  // Receives the body in order; `offset` is where the bytes lie in the whole. It may throw.
  std::function<void(uint64_t offset, std::string_view bytes)> on_body;
  // If set, the request is a HEAD, and this receives each answer's headers, redirects included.
  std::function<void(const Headers&)> on_headers;
};

// Returns the URL of the next page, if the answer names one. Follows redirects, and shows the token
// to the hub alone. Throws TransientError, StatusError or Error.
std::string get(const Get& request, const HubSettings& settings);

// Percent-encodes all but unreserved characters and those in `keep`.
std::string url_encode(std::string_view text, std::string_view keep = "");

// Sleeps before the next try: as long as the server asked, or longer for each failure in a row.
// False if there should be none, since the wait is unreasonable or `stop` has been set.
bool back_off(const TransientError& error, int failures, const HubSettings& settings,
              const std::atomic<bool>* stop = nullptr);

}  // namespace plait::hub
