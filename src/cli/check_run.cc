#include "cli/check_run.h"

#include <latch>
#include <mutex>

#include "base/format.h"
#include "base/hash.h"

namespace plait {
namespace {

constexpr int kAnswerTokens = 12;
constexpr int kStepRows = 2 * kPageTokens;

void run_together(Engine& engine, std::vector<Request> requests, CheckRun& run) {
  std::latch running(std::ssize(requests));
  std::mutex mutex;
  const size_t first = run.answers.size();
  run.answers.resize(first + requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    requests[i].on_output = [&, i](const Output& output) {
      {
        const std::lock_guard lock(mutex);
        if (output.token) run.answers[first + i].push_back(*output.token);
        if (run.error.empty()) run.error = output.error;
      }
      if (output.finish) running.count_down();
    };
  }
  engine.submit_all(std::move(requests));
  running.wait();
  if (const auto failure = engine.failure()) throw DeviceError(*failure);
}

}  // namespace

std::vector<Request> check_requests(const ModelInfo& model, int most_tokens) {
  // The first is longer than a small step, and the second's answer crosses the end of a page.
  constexpr std::array kLengths{150, 59, 5};
  std::vector<Request> requests;
  for (size_t i = 0; i < kLengths.size(); ++i) {
    Request& request = requests.emplace_back();
    request.label = str("prompt-{}", i);
    request.max_tokens = model.has_head ? kAnswerTokens : 0;
    request.pooling = model.has_head ? Pooling::kNone : Pooling::kMean;
    request.sampling = {.temperature = i == 1 ? 1.0F : 0.0F, .top_k = 20, .seed = i};
    const int length = std::clamp(most_tokens - kAnswerTokens, 1, kLengths.at(i));
    for (int position = 0; position < length; ++position)
      request.prompt.push_back(
          static_cast<int32_t>(keyed_bits(i, position % 23) % model.vocabulary));
    if (i != 2 || !model.has_head) continue;
    // Held to one token, any model repeats itself. This also takes the steered path.
    request.constraints.allowed_tokens = {request.prompt.front()};
  }
  return requests;
}

CheckRun run_requests(Startup& startup, const Model& model, ModelFlags flags,
                      const std::vector<Request>& requests, const CheckWay& way,
                      const std::filesystem::path& trace) {
  EngineOptions options = startup.engine_options();
  options.max_model_len =
      options.max_model_len.value_or(std::min(model.info().max_positions, 4 * kStepRows));
  options.max_num_seqs = options.max_num_seqs.value_or(4);
  if (way.batched) options.max_num_batched_tokens = std::max(kStepRows, *options.max_num_seqs);
  options.enforce_eager = !way.graphs;
  options.speculates = way.speculating;
  options.adaptive_drafts = false;
  options.pooling = !model.info().has_head;
  flags.watch.trace.file = trace;
  for (const Request& request : requests)
    flags.watch.trace.filter.requests.names.push_back(request.label);

  const auto recorder = startup.make_recorder(flags);
  Engine engine(startup.backend(), model, options, {}, startup.ranks(), recorder.get());
  CheckRun run{.graphs = engine.memory().graphs};
  if (way.cached) {
    std::vector<Request> earlier = requests;
    for (Request& request : earlier) request.label.clear();
    run_together(engine, std::move(earlier), run);
    run.answers.clear();
  }
  if (way.batched) {
    run_together(engine, requests, run);
  } else {
    for (const Request& request : requests) run_together(engine, {request}, run);
  }
  run.stats = engine.stats();
  return run;
}

}  // namespace plait
