#include "engine/replay.h"

#include <deque>

#include "engine/crew.h"

namespace plait {
namespace {

void steer(const trace::ScriptedStep& step, Crew& crew) {
  crew.await_drafts();
  for (size_t sample = 0; sample < step.steering.size(); ++sample) {
    const SteeringRow row = crew.steering()[sample];
    row.steering = step.steering[sample].steering;
    std::ranges::copy(step.steering[sample].biases, row.biases);
    std::ranges::copy(step.steering[sample].mask, row.mask);
  }
  crew.finish(step.plan.descriptor.shape().samples);
}

}  // namespace

void replay(trace::Script& script, Backend& backend, const Model& model, EngineOptions options,
            Ranks* ranks, trace::Recorder& recorder) {
  const StepLimits& limits = script.limits();
  options.max_num_seqs = limits.seqs;
  options.max_num_batched_tokens = limits.rows;
  options.max_model_len = limits.length;
  options.num_gpu_blocks_override = script.blocks();
  options.pooling = script.pooling();
  options.speculates = limits.drafts > 0;
  const Fit fit = fit_all(backend, model, options, ranks);
  std::deque<Crew> crews;
  for (int replica = 0; replica < fit.engine.replicas; ++replica)
    crews.emplace_back(backend, model, runner_options(fit, options, false), ranks, replica);
  if (fit.limits.state_blocks != limits.state_blocks || fit.limits.drafts != limits.drafts ||
      fit.limits.generating_rows != limits.generating_rows) {
    throw ConfigError(
        "The trace's steps are for another drafter or another size of state. Replay it without "
        "flags that change those.");
  }

  recorder.begin(fit.limits, options.pooling, false);
  for (const auto& [spec, label, choice] : script.requests()) recorder.admit(spec, label, choice);
  for (trace::ScriptedStep& step : script.steps()) {
    Crew& crew = crews.at(step.replica);
    StepPlan& plan = step.plan;
    plan.watch.traced.assign(plan.members.size(), 1);
    recorder.choose(plan.number, plan);
    crew.turn(&plan);
    while (crew.flight().returned() == 0) crew.turn(nullptr);
    if (plan.steered) steer(step, crew);
    StepReport report;
    crew.retire(plan, report);
    recorder.take(plan.number, plan, report);
  }
}

}  // namespace plait
