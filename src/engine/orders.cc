#include "engine/orders.h"

#include <algorithm>

namespace plait {
namespace {

// How many rows reach as far as any member's do.
size_t rows_up_to(const StepPlan& plan, RowRange StepMember::* range) {
  int end = 0;
  for (const StepMember& member : plan.members)
    end = std::max(end, (member.*range).first + (member.*range).count);
  return end;
}

std::span<uint32_t> mask_of(const SteeringTable& table, int row) {
  return {table[row].mask,
          static_cast<size_t>(table[row].steering.mask == MaskKind::kNone ? 0 : table.mask_words)};
}

std::span<TokenBias> biases_of(const SteeringTable& table, int row) {
  return {table[row].biases, static_cast<size_t>(table[row].steering.bias_count)};
}

}  // namespace

void save_plan(const StepPlan& plan, Message& message) {
  plan.descriptor.save(message);
  message.put(plan.members, plan.scores_samples, plan.steered, plan.copies, plan.needs_all_logits);
  const StepWatch& watch = plan.watch;
  message.put(watch.reports, watch.traced, watch.checked, watch.timed, watch.after_pause,
              watch.forced_drafts, watch.forced_draws);
}

void load_plan(Message& message, StepPlan& plan, std::vector<std::vector<int32_t>>& histories) {
  plan.descriptor.load(message, histories);
  message.get(plan.members, plan.scores_samples, plan.steered, plan.copies, plan.needs_all_logits);
  StepWatch& watch = plan.watch;
  message.get(watch.reports, watch.traced, watch.checked, watch.timed, watch.after_pause,
              watch.forced_drafts, watch.forced_draws);
}

void save_steering(const SteeringTable& table, int rows, Message& message) {
  message.put(rows);
  for (int row = 0; row < rows; ++row)
    message.put(table[row].steering, biases_of(table, row), mask_of(table, row));
}

void load_steering(Message& message, const SteeringTable& table) {
  const int rows = message.take<int>();
  for (int row = 0; row < rows; ++row) {
    message.get(table[row].steering);
    message.fill(biases_of(table, row));
    message.fill(mask_of(table, row));
  }
}

void save_results(const StepResults& results, const StepPlan& plan, int hidden, Message& message) {
  message.put(results.tokens, results.outcomes,
              results.sample_scores.first(plan.scores_samples ? results.tokens.size() : 0),
              results.prompt_scores.first(rows_up_to(plan, &StepMember::scored)),
              std::span(results.hidden, hidden * rows_up_to(plan, &StepMember::pooled)),
              results.seconds, results.gap_seconds);
}

StepResults ReceivedResults::load(Message& message) {
  message.get(tokens_, outcomes_, sample_scores_, prompt_scores_, hidden_);
  StepResults results{tokens_, outcomes_, sample_scores_, prompt_scores_, hidden_.data()};
  message.get(results.seconds, results.gap_seconds);
  return results;
}

}  // namespace plait
