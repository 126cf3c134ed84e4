#include "cli/run_batch.h"

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "base/error.h"
#include "base/format.h"
#include "base/json.h"
#include "base/log.h"
#include "batch/dispatcher.h"
#include "batch/results.h"
#include "cli/signals.h"
#include "server/api.h"

namespace plait {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr int kSomeFailedStatus = 2;

void check_paths(const BatchFlags& flags) {
  if (flags.input_file.empty() || flags.output_file.empty())
    throw ConfigError("Name the requests with --input-file, and the results with --output-file.");
  for (const std::string& path : {flags.input_file, flags.output_file}) {
    if (path.starts_with("http://") || path.starts_with("https://"))
      throw ConfigError("run-batch takes files, not URLs. Fetch and upload them with curl.");
  }
  std::error_code ignored;
  if (std::filesystem::equivalent(flags.input_file, flags.output_file, ignored))
    throw ConfigError("--output-file would overwrite --input-file. Name another.");
}

template <typename Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

// Whatever changes the text of an answer. The device and the engine's sizes may differ when a run
// resumes, since they are what one changes after a failure.
Json settings_of(const ModelFlags& model, const RequestFlags& requests) {
  const std::string name = model.model.substr(0, model.model.find_last_not_of('/') + 1);
  return {
      {"--model", name},
      {"--revision", model.revision},
      {"--load-format", model.load_format == LoadFormat::kDummy},
      {"--hf-overrides", model.hf_overrides},
      {"--quantization", model.formats.quantization},
      {"--activation-dtype", model.formats.bf16_activations},
      {"--kv-cache-dtype", name_of(model.state.cache.value_or(DType::kBF16))},
      {"--kv-cache-dtype (auto or not)", !model.state.cache},
      {"--mamba-ssm-cache-dtype", name_of(model.state.recurrent)},
      {"--seed", or_null(model.engine.seed)},
      {"--logprobs-mode", model.engine.logprobs_mode},
      {"--tokenizer", requests.tokenizer},
      {"--tokenizer-mode", requests.tokenizer_mode},
      {"--skip-tokenizer-init", requests.skip_tokenizer_init},
      {"--chat-template", requests.chat_template},
      {"--default-chat-template-kwargs", requests.default_chat_template_kwargs},
      {"--generation-config", requests.generation_config},
      {"--override-generation-config", requests.override_generation_config},
      {"--reasoning-parser", or_null(requests.reasoning_parser)},
      {"--tool-call-parser", or_null(requests.tool_call_parser)},
      {"--exclude-tools-when-tool-choice-none", requests.api.exclude_tools_when_tool_choice_none},
      {"--pooler-config", requests.task.pooler_config}};
}

std::string clock_time(double seconds) {
  const auto whole = static_cast<int64_t>(seconds);
  return str("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

struct Tally {
  size_t total = 0;
  size_t earlier = 0;  // Answered by a run before this one.
  size_t answered = 0;
  size_t failed = 0;
  Clock::time_point began = Clock::now();

  size_t ended() const { return earlier + answered + failed; }
  double seconds() const { return std::chrono::duration<double>(Clock::now() - began).count(); }

  void report(const Engine& engine) const {
    const auto rate = static_cast<double>(answered) / seconds();
    log_info(
        "{} of {} requests ({}%), {} failed, {:.0f} tokens/s{}", ended(), total,
        100 * ended() / total, failed,
        static_cast<double>(engine.stats().generated_tokens) / seconds(),
        rate > 0 ? str(", {} left", clock_time(static_cast<double>(total - ended()) / rate)) : "");
  }
};

// Returns the signal that cut it short, or 0.
int answer(const ModelFlags& model_flags, const BatchFlags& flags, Launch& launch,
           std::deque<const batch::Line*> lines, batch::Results& results, Tally& tally) {
  constexpr auto kPeriod = 5s;
  RunningModel model(model_flags, flags.requests, RunningModel::Needs::kNothing, launch);
  const Engine& engine = *model.served().engine;
  Api api(model.served(), {}, {});
  SignalCatcher signals({SIGINT, SIGTERM});
  // Twice what runs, so that the engine has the next ones at hand.
  const auto window =
      static_cast<size_t>(std::min(2 * engine.limits().max_num_seqs * engine.limits().replicas,
                                   engine.limits().max_num_queued_reqs));
  batch::Dispatcher dispatcher(api, std::move(lines),
                               {window, model_flags.engine.seed, [&] { signals.wake(); }});

  const auto record = [&](const batch::Line& line, const batch::Outcome& outcome) {
    if (const auto cause = engine.failure(); cause && !outcome.error.empty()) {
      log_error("The engine has stopped: {} Run the same command to go on from here.", *cause);
      std::fflush(nullptr);
      std::_Exit(EXIT_FAILURE);  // Destructors would wait for a device that may never answer.
    }
    results.add(line, outcome);
    if (!outcome.error.empty()) log_warning("Line {}: {:.300}", line.number, outcome.error);
    ++(outcome.error.empty() ? tally.answered : tally.failed);
  };
  tally.began = Clock::now();
  for (Clock::time_point due = tally.began; !dispatcher.advance(record);) {
    if (Clock::now() >= due) {
      results.sync();
      if (flags.log_stats) tally.report(engine);
      due = Clock::now() + kPeriod;
    }
    if (const int signal = signals.wait(100ms)) return signal;
  }
  return 0;
}

}  // namespace

int run_batch(const ModelFlags& model_flags, const BatchFlags& flags, Launch& launch) {
  check_paths(flags);
  std::signal(SIGPIPE, SIG_IGN);  // A log's reader may leave.
  std::signal(SIGXFSZ, SIG_IGN);  // The write fails instead, and says why.
  const batch::Input input(flags.input_file);
  batch::Results results(flags.output_file, settings_of(model_flags, flags.requests));

  std::deque<const batch::Line*> lines;
  for (const batch::Line& line : input.lines()) {
    if (!results.has_answer(line)) lines.push_back(&line);
  }
  Tally tally{.total = input.lines().size(), .earlier = input.lines().size() - lines.size()};
  if (tally.earlier > 0) {
    log_info("{} of {} requests have answers in {}", tally.earlier, tally.total,
             results.progress_path().string());
  }
  if (!lines.empty()) {
    if (const int signal = answer(model_flags, flags, launch, std::move(lines), results, tally)) {
      results.sync();
      log_info("Stopped after {} of {} requests. Run the same command to go on.", tally.ended(),
               tally.total);
      return 128 + signal;
    }
  }

  results.publish(input);
  log_info("Wrote {} results to {}. This run answered {} in {}", tally.total, flags.output_file,
           tally.answered, clock_time(tally.seconds()));
  if (tally.failed == 0) return EXIT_SUCCESS;
  log_error("{} of {} lines failed. Correct them and run the same command, which keeps the rest.",
            tally.failed, tally.total);
  return kSomeFailedStatus;
}

}  // namespace plait
