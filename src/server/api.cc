#include "server/api.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/format.h"
#include "base/log.h"
#include "server/anthropic/routes.h"
#include "server/limits.h"
#include "server/openai/routes.h"
#include "server/page/page.h"
#include "server/request_fields.h"
#include "server/status_error.h"
#include "trace/recorder.h"

namespace plait {
namespace {

enum class Guard : uint8_t { kKey, kOpen };

struct Route {
  std::string_view method;
  std::string_view path;
  http::Response (*handler)(const ServedModel&, const http::Request&);
  Guard guard = Guard::kKey;
};

// Reaching a handler at all means that the server is well.
http::Response healthy(const ServedModel&, const http::Request&) { return {}; }

http::Response version(const ServedModel&, const http::Request&) {
  return {.body = json_text({{"version", PLAIT_VERSION}})};
}

http::Response load(const ServedModel& model, const http::Request&) {
  const EngineStats stats = model.engine->stats();
  return {.body = json_text({{"server_load", stats.running + stats.waiting}})};
}

http::Response metrics(const ServedModel& model, const http::Request&) {
  return {.content_type = "text/plain; version=0.0.4; charset=utf-8",
          .body = model.metrics->render()};
}

http::Response reset_prefix_cache(const ServedModel& model, const http::Request&) {
  model.engine->reset_prefix_cache();
  return {};
}

trace::Recorder& profiler_of(const ServedModel& model) {
  if (model.recorder != nullptr && model.recorder->offers_timelines()) return *model.recorder;
  throw StatusError(404, "Profiling is off. Start the server with --profiler-config.");
}

http::Response start_profile(const ServedModel& model, const http::Request&) {
  profiler_of(model).start_timeline();
  return {};
}

http::Response stop_profile(const ServedModel& model, const http::Request&) {
  return {.body = json_text({{"timeline", profiler_of(model).stop_timeline().string()}})};
}

http::Response page(const ServedModel&, const http::Request&) {
  return {.content_type = "text/html; charset=utf-8",
          .headers = {{"Content-Security-Policy",
                       "default-src 'none'; connect-src 'self'; script-src 'unsafe-inline'; "
                       "style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"}},
          .body = std::string(page_html())};
}

constexpr std::array kRoutes{
    Route{"POST", "/v1/chat/completions", openai::chat_completions},
    Route{"POST", "/v1/completions", openai::completions},
    Route{"POST", "/v1/responses", openai::responses},
    Route{"POST", "/v1/messages", anthropic::messages},
    Route{"POST", "/v1/messages/count_tokens", anthropic::count_tokens},
    Route{"POST", "/v1/embeddings", openai::embeddings},
    Route{"POST", "/score", openai::score},
    Route{"POST", "/v1/score", openai::score},
    Route{"POST", "/rerank", openai::rerank},
    Route{"POST", "/v1/rerank", openai::rerank},
    Route{"POST", "/v2/rerank", openai::rerank},
    Route{"GET", "/v1/models", openai::models},
    Route{"POST", "/tokenize", openai::tokenize},
    Route{"POST", "/detokenize", openai::detokenize},
    Route{"POST", "/reset_prefix_cache", reset_prefix_cache},
    Route{"POST", "/start_profile", start_profile},
    Route{"POST", "/stop_profile", stop_profile},
    Route{"GET", "/", page},
    Route{"GET", "/version", version},
    Route{"GET", "/load", load, Guard::kOpen},
    Route{"GET", "/metrics", metrics, Guard::kOpen},
    Route{"GET", "/health", healthy, Guard::kOpen},
    Route{"GET", "/ping", healthy, Guard::kOpen},
    Route{"POST", "/ping", healthy, Guard::kOpen},
};

std::string list_routes() {
  std::string list;
  for (const Route& route : kRoutes)
    list += str("{}{} {}", list.empty() ? "" : ", ", route.method, route.path);
  return list;
}

http::Response response_to(const RequestError& error, std::string_view path) {
  const auto* with_status = dynamic_cast<const StatusError*>(&error);
  const bool busy = dynamic_cast<const BusyError*>(&error) != nullptr;
  const int status = with_status ? with_status->status() : busy ? 429 : 400;
  http::Response response{.status = status,
                          .body = path.starts_with("/v1/messages")
                                      ? anthropic::error_body(status, error.what())
                                      : openai::error_body(status, error.what(), error.param())};
  const auto route = std::ranges::find(kRoutes, path, &Route::path);
  if (status == 405) response.headers.emplace_back("Allow", route->method);
  if (busy || status == 503) response.headers.emplace_back("Retry-After", "1");
  if (status == 401)
    response.headers.emplace_back("WWW-Authenticate",
                                  path == "/" ? R"(Basic realm="Plait")" : "Bearer");
  return response;
}

}  // namespace

Api::Api(const ServedModel& model, Access access, std::string root_path)
    : model_(model), access_(std::move(access)), root_path_(std::move(root_path)) {
  root_path_.erase(root_path_.find_last_not_of('/') + 1);
}

http::Response Api::handle(const http::Request& request) {
  const std::string_view path = path_of(request);
  http::Response response;
  try {
    // A browser's preflight never has a key.
    if (request.method != "OPTIONS") response = route(request, path);
  } catch (const RequestError& error) {
    response = response_to(error, path);
    // The message may quote a prompt, which does not belong in a log.
    log_info("{:.20} {:.100} got {}{}", request.method, request.path, response.status,
             error.param().empty() ? "" : str(" for `{}`", error.param()));
  }
  add_headers(request, response);
  return response;
}

http::Response Api::failure(int status, std::string_view message) {
  return {.status = status, .body = openai::error_body(status, message)};
}

http::Response Api::refusal(const http::Request& request, int status, std::string_view message) {
  http::Response response =
      response_to(StatusError(status, std::string(message)), path_of(request));
  add_headers(request, response);
  return response;
}

std::string_view Api::path_of(const http::Request& request) const {
  const std::string_view path = request.path;
  return path.starts_with(root_path_ + "/") ? path.substr(root_path_.size()) : path;
}

void Api::add_headers(const http::Request& request, http::Response& response) const {
  access_.add_cors_headers(request, response);
  // Each dialect's clients look for a name of their own.
  const std::string_view given = request.header("x-request-id").substr(0, kMaxLabelBytes);
  response.headers.emplace_back(
      path_of(request).starts_with("/v1/messages") ? "Request-Id" : "X-Request-Id",
      given.empty() ? "req_" + random_label() : std::string(given));
}

void Api::require_health() const {
  if (!accepting_) throw StatusError(503, "The server is shutting down.");
  if (const auto cause = model_.engine->failure()) {
    throw StatusError(503,
                      str("The engine has stopped, and the server needs a restart: {}", *cause));
  }
}

http::Response Api::route(const http::Request& request, std::string_view path) {
  const auto named = std::ranges::find(kRoutes, path, &Route::path);
  if ((named == kRoutes.end() || named->guard == Guard::kKey) && !access_.admits(request)) {
    throw StatusError(
        401, "The API key is missing or wrong. Send it as a bearer token, or as x-api-key.");
  }
  if (named == kRoutes.end()) {
    throw StatusError(404,
                      str("There is no route {:.100}. This server has {}.", path, list_routes()));
  }
  if (named->handler != metrics) require_health();
  for (const Route& route : kRoutes) {
    if (route.path == path && route.method == request.method) return route.handler(model_, request);
  }
  throw StatusError(405, str("{} takes {} requests.", path, named->method));
}

}  // namespace plait
