#include "cli/serve.h"

#include <sys/resource.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>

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
void raise_descriptor_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

// A launch line that counts on the key must not end up with an open server.
void refuse_api_key() {
  const char* key = std::getenv("VLLM_API_KEY");
  if (key == nullptr || *key == '\0') return;
  throw ConfigError(
      "VLLM_API_KEY is set, and API keys are not implemented in Plait. Unset it, and check keys in "
      "a proxy.");
}

void announce(const ServedModel& model, const std::string& url) {
  const char* path = model.chat_template ? "chat/completions" : "completions";
  const char* input = model.chat_template ? R"("messages": [{"role": "user", "content": "Hello!"}])"
                      : model.tokenizer   ? R"("prompt": "Once upon a time")"
                                          : R"("prompt": [1, 2, 3])";
  const std::string text =
      str("\nServing {} on {}. Try:\n\n"
          "curl {}/v1/{} -H 'Content-Type: application/json' -d '{{{}, \"max_tokens\": 64}}'\n\n",
          model.names.front(), url, url, path, input);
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
    if (now.steps != last_.steps) {
      log_info(
          "Prefill {:.0f} tokens/s, decode {:.1f} tokens/s, {} running, {} waiting, cache "
          "{:.1f}% full",
          (now.prompt_tokens - last_.prompt_tokens) / seconds,
          (now.generated_tokens - last_.generated_tokens) / seconds, now.running, now.waiting,
          100.0 * now.used_blocks / engine_.memory().blocks);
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

int run_serve(const ModelFlags& model_flags, const ServeFlags& flags) {
  refuse_api_key();
  raise_descriptor_limit();
  std::signal(SIGPIPE, SIG_IGN);  // A log's reader may leave.

  http::Server server(flags.http);
  RunningModel model(model_flags, flags.requests, RunningModel::Needs::kNothing);
  Api api(model.served());
  SignalCatcher signals({SIGINT, SIGTERM});
  server.start(api);
  announce(model.served(), server.url());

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
  return model.served().engine->failure() ? EXIT_FAILURE : EXIT_SUCCESS;
}

}  // namespace plait
