#include "engine/step_loop.h"

#include <utility>

#include "base/error.h"

namespace plait {

StepLoop::StepLoop(Backend& backend, const Model& model, const Fit& fit, bool graphs,
                   StepCallback on_step)
    : scheduler_(fit.limits, fit.memory.blocks),
      runner_(backend, model,
              {.limits = fit.limits,
               .scratch_bytes = fit.memory.working_bytes,
               .blocks = fit.memory.blocks,
               .graphs = graphs,
               .timed = on_step != nullptr}),
      on_step_(std::move(on_step)) {}

EngineStats StepLoop::stats() const {
  EngineStats stats = totals_;
  stats.running = scheduler_.running();
  stats.waiting = scheduler_.waiting();
  stats.used_blocks = scheduler_.used_blocks();
  stats.preemptions = scheduler_.preemptions();
  return stats;
}

void StepLoop::add(SequenceSpec spec, OutputCallback on_output) {
  clients_[spec.id] = {.on_output = std::move(on_output),
                       .wants_logprobs = spec.settings.logprobs != kNoLogprobs,
                       .unreported_prompt_tokens = static_cast<int>(spec.prompt.size())};
  scheduler_.add(std::move(spec));
}

void StepLoop::cancel(RequestId id) {
  const auto client = clients_.extract(id);
  if (client.empty()) return;
  scheduler_.cancel(id);
  client.mapped().on_output({.finish = FinishReason::kCancelled});
}

void StepLoop::advance() {
  if (runner_.can_launch()) {
    StepPlan& next = plans_[(totals_.steps + runner_.steps_in_flight()) % plans_.size()];
    if (scheduler_.plan(next)) {
      runner_.launch(next);
      return;
    }
  }
  const StepPlan& oldest = plans_[totals_.steps % plans_.size()];
  results_ = runner_.retire();
  undelivered_ = scheduler_.commit(oldest, results_.tokens);
  ++totals_.steps;
  for (const Progress& progress : undelivered_) {
    if (progress.token) ++totals_.generated_tokens;
    if (progress.token || progress.end != Progress::End::kNone) {
      totals_.prompt_tokens +=
          std::exchange(clients_.at(progress.member.id).unreported_prompt_tokens, 0);
    }
  }
  if (on_step_) on_step_({oldest.descriptor.shape(), results_.seconds, results_.gap_seconds});
}

void StepLoop::deliver() {
  for (const Progress& progress : std::exchange(undelivered_, {})) deliver(progress);
}

void StepLoop::deliver(const Progress& progress) {
  const StepMember& member = progress.member;
  Client& client = clients_.at(member.id);
  const auto scores = results_.prompt_scores.subspan(member.scored.first, member.scored.count);
  client.prompt_scores.insert(client.prompt_scores.end(), scores.begin(), scores.end());
  if (!progress.token && progress.end == Progress::End::kNone) return;

  const std::vector<TokenScore> prompt_scores = std::exchange(client.prompt_scores, {});
  Output output{.token = progress.token, .prompt_scores = prompt_scores};
  if (progress.token && client.wants_logprobs)
    output.score = &results_.sample_scores[member.sample];
  if (progress.end == Progress::End::kStop) output.finish = FinishReason::kStop;
  if (progress.end == Progress::End::kLength) output.finish = FinishReason::kLength;
  client.on_output(output);
  if (output.finish) clients_.erase(member.id);
}

void StepLoop::abandon(FinishReason reason, std::string_view error) {
  for (const auto& [id, client] : std::exchange(clients_, {})) {
    client.on_output({.finish = reason, .error = error});
  }
}

}  // namespace plait
