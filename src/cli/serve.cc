#include "cli/serve.h"

#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "base/error.h"
#include "base/format.h"
#include "base/log.h"
#include "cli/signals.h"
#include "server/api.h"

namespace plait {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// Each client holds a descriptor, and the usual soft limit is 1,024.
http::ServerOptions with_room_for_clients(http::ServerOptions options) {
  constexpr rlim_t kOtherFiles = 256;  // Our own, and clients that are being turned away.
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return options;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
  const rlim_t room = limit.rlim_max - std::min(kOtherFiles, limit.rlim_max / 2);
  if (std::cmp_less(room, options.max_connections)) {
    options.max_connections = static_cast<int>(room);
    log_warning(
        "The process may open {} files, so --max-connections is {}. For more, raise `ulimit -Hn`.",
        limit.rlim_max, room);
  }
  return options;
}

void warn_if_open(const http::Server& server, const Access& access) {
  if (server.is_loopback() || !access.api_keys.empty()) return;
  log_warning("Anyone who can reach {} may use this server. Give --api-key, or --host 127.0.0.1.",
              server.url());
}

Access with_key_from_environment(Access access) {
  const char* key = std::getenv("VLLM_API_KEY");
  if (access.api_keys.empty() && key != nullptr && *key != '\0') access.api_keys = {key};
  if (std::ranges::count(access.api_keys, "") > 0) {
    throw ConfigError(
        "--api-key is empty, which would admit anyone. Give a key, or drop the flag.");
  }
  return access;
}

// A route, and a body for it.
std::pair<const char*, const char*> example_request(const ServedModel& model) {
  if (model.task == Task::kScore)
    return {"rerank", R"("query": "Tides", "documents": ["The moon", "A cake"])"};
  if (model.task == Task::kEmbed)
    return {"embeddings", model.tokenizer ? R"("input": "Hello!")" : R"("input": [1, 2, 3])"};
  if (model.chat)
    return {"chat/completions",
            R"("messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64)"};
  return {"completions",
          model.tokenizer ? R"("prompt": "Once upon a time")" : R"("prompt": [1, 2, 3])"};
}

void announce(const ServedModel& model, const Access& access, const std::string& url) {
  const auto [path, body] = example_request(model);
  const bool chats = model.task == Task::kGenerate && model.chat;
  const std::string text =
      str("\nServing {} on {}. {}:\n\ncurl {}/v1/{} -H 'Content-Type: application/json'{} -d "
          "'{{{}}}'\n\n",
          model.names.front(), url, chats ? "Open that in a browser, or try" : "Try", url, path,
          access.api_keys.empty() ? "" : R"( -H "Authorization: Bearer $KEY")", body);
  std::fputs(text.c_str(), stdout);
  std::fflush(stdout);
}

// A line for each period in which the engine did anything.
class ActivityLog {
 public:
  static constexpr auto kPeriod = 10s;

  explicit ActivityLog(const Engine& engine) : engine_(engine) {}

  void report() {
    const EngineStats now = engine_.stats();
    const double seconds = std::chrono::duration<double>(Clock::now() - time_).count();
    const auto prompt = static_cast<double>(now.prompt_tokens - last_.prompt_tokens);
    const auto cached = static_cast<double>(now.cached_tokens - last_.cached_tokens);
    if (now.steps != last_.steps) {
      log_info(
          "Prefill {:.0f} tokens/s, decode {:.1f} tokens/s, {} running, {} waiting, cache "
          "{:.1f}% in use, {:.1f}% of prompts cached",
          (prompt - cached) / seconds, (now.generated_tokens - last_.generated_tokens) / seconds,
          now.running, now.waiting,
          100.0 * now.used_blocks / engine_.memory().blocks / engine_.limits().replicas,
          100 * cached / std::max(prompt, 1.0));
    }
    last_ = now;
    time_ = Clock::now();
  }

 private:
  const Engine& engine_;
  EngineStats last_;
  Clock::time_point time_ = Clock::now();
};

// Returns when the last response is out, at the limit, or on another signal.
void drain(const http::Server& server, SignalCatcher& signals, std::chrono::seconds limit) {
  const Clock::time_point deadline = Clock::now() + limit;
  while (server.requests_in_flight() > 0 && Clock::now() < deadline && signals.wait(10ms) == 0) {
  }
}

}  // namespace

int run_serve(const ModelFlags& model_flags, const ServeFlags& flags, Launch& launch) {
  const Access access = with_key_from_environment(flags.access);
  std::signal(SIGPIPE, SIG_IGN);  // A log's reader may leave.

  http::Server server(with_room_for_clients(flags.http));
  warn_if_open(server, access);
  RunningModel model(model_flags, flags.requests, RunningModel::Needs::kNothing, launch);
  Api api(model.served(), access, flags.root_path);
  SignalCatcher signals({SIGINT, SIGTERM});
  server.start(api);
  announce(model.served(), access, server.url());

  ActivityLog activity(*model.served().engine);
  int signal = 0;
  while ((signal = signals.wait(ActivityLog::kPeriod)) == 0) {
    if (flags.log_stats) activity.report();
  }

  api.stop_accepting();
  log_info("Shutting down, with {} requests under way", server.requests_in_flight());
  if (signal == SIGTERM) drain(server, signals, std::chrono::seconds(flags.shutdown_timeout_s));
  model.abort_generations();
  drain(server, signals, 5s);  // For the errors to reach their clients.
  server.stop();
  if (!model.served().engine->failure()) return EXIT_SUCCESS;
  std::fflush(nullptr);
  std::_Exit(EXIT_FAILURE);  // Destructors would wait for a device that may never answer.
}

}  // namespace plait
