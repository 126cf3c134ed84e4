#include "server/api.h"

#include <array>
#include <string>

#include "base/format.h"
#include "base/log.h"
#include "server/openai/routes.h"
#include "server/status_error.h"

namespace plait {
namespace {

struct Route {
  std::string_view method;
  std::string_view path;
  http::Response (*handler)(const ServedModel&, const http::Request&);
};

// Reaching a handler at all means that the server is well.
http::Response healthy(const ServedModel&, const http::Request&) { return {}; }

constexpr std::array kRoutes{
    Route{"POST", "/v1/chat/completions", openai::chat_completions},
    Route{"POST", "/v1/completions", openai::completions},
    Route{"GET", "/v1/models", openai::models},
    Route{"POST", "/tokenize", openai::tokenize},
    Route{"POST", "/detokenize", openai::detokenize},
    Route{"GET", "/health", healthy},
    Route{"GET", "/ping", healthy},
    Route{"POST", "/ping", healthy},
};

std::string list_routes() {
  std::string list;
  for (const Route& route : kRoutes) {
    list += str("{}{} {}", list.empty() ? "" : ", ", route.method, route.path);
  }
  return list;
}

}  // namespace

http::Response Api::handle(const http::Request& request) {
  try {
    return route(request);
  } catch (const RequestError& error) {
    const auto* with_status = dynamic_cast<const StatusError*>(&error);
    const int status = with_status ? with_status->status() : 400;
    // The message may quote a prompt, which does not belong in a log.
    log_info("{} {:.100} got {}{}", request.method, request.path, status,
             error.param().empty() ? "" : str(" for `{}`", error.param()));
    return {.status = status, .body = openai::error_body(status, error.what(), error.param())};
  }
}

http::Response Api::failure(int status, std::string_view message) {
  return {.status = status, .body = openai::error_body(status, message)};
}

http::Response Api::route(const http::Request& request) {
  if (!accepting_) throw StatusError(503, "The server is shutting down.");
  if (const auto cause = model_.engine->failure()) {
    throw StatusError(503,
                      str("The engine has stopped, and the server needs a restart: {}", *cause));
  }
  std::string_view allowed;
  for (const Route& route : kRoutes) {
    if (route.path != request.path) continue;
    if (route.method == request.method) return route.handler(model_, request);
    allowed = route.method;
  }
  if (allowed.empty()) {
    throw StatusError(
        404, str("There is no route {:.100}. This server has {}.", request.path, list_routes()));
  }
  http::Response response = failure(405, str("{} takes {} requests.", request.path, allowed));
  response.headers.emplace_back("Allow", allowed);
  return response;
}

}  // namespace plait
