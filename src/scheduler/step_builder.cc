#include "scheduler/step_builder.h"

#include <algorithm>

#include "ops/best_logits.h"

namespace plait {
namespace {

// Tells the device what it lacks to run a sequence up to position `end`.
void send_tables(StepWriter& descriptor, Sequence& seq, int end) {
  Residence& home = seq.residence;
  if (home.tokens_sent == 0) {
    descriptor.patch_settings(home.slot, seq.settings);
    descriptor.patch(SlotTable::kStateBlocks, home.slot, 0, home.lease.state_blocks);
  }
  const auto send = [&](SlotTable table, std::span<const int32_t> row, int& sent, int needed) {
    if (needed <= sent) return;
    descriptor.patch(table, home.slot, sent, row.subspan(sent, needed - sent));
    sent = needed;
  };
  send(SlotTable::kPages, home.lease.pages, home.pages_sent, ceil_div(end, kPageTokens));
  // One token more than runs, because a prompt row is scored on the token after it.
  send(SlotTable::kTokens, seq.tokens, home.tokens_sent, std::min(end + 1, seq.length()));
}

// The tokens and pages that the device has not been sent, because they came from the cache.
int inherited_words(const Sequence& seq, int start) {
  return seq.residence.tokens_sent == 0 ? start + start / kPageTokens : 0;
}

}  // namespace

StepBuilder::StepBuilder(StepPlan& step, const StepLimits& limits, uint64_t number, uint64_t turn)
    : step_(step), limits_(limits), turn_(turn) {
  step.number = number;
  step.descriptor.clear();
  step.members.clear();
  step.copies.clear();
  step.scores_samples = step.steered = step.needs_all_logits = false;
}

// Streams wait for the whole step. While there are any, a row deep in a prompt counts for more.
double StepBuilder::row_cost(int position) const {
  if (step_.descriptor.shape().generating_seqs == 0 || limits_.attention_parity == 0) return 1;
  return 1 + static_cast<double>(position) / static_cast<double>(limits_.attention_parity);
}

int StepBuilder::prompt_rows_that_fit(const Sequence& seq, int start, double share) const {
  if (inherited_words_ + inherited_words(seq, start) > limits_.inherited_words()) return 0;
  int room = static_cast<int>(std::max(0.0, share * limits_.rows - work_) / row_cost(start));
  if (share == 1 && step_.descriptor.prompts().empty()) room = std::max(room, kPageTokens);
  room = std::min(room, limits_.rows - step_.descriptor.shape().rows);
  const int left = seq.prompt_length - start;
  return left <= room ? left : room / kPageTokens * kPageTokens;
}

void StepBuilder::add_generating(Sequence& seq, int rows) {
  work_ += rows;
  const bool draws = add_member(seq, rows).sample != kNoSample;
  step_.descriptor.add_generating(seq.residence.slot, rows, draws);
}

void StepBuilder::add_verifying(Sequence& seq, int drafts) {
  work_ += 1 + drafts;
  add_member(seq, 1, drafts);
  step_.descriptor.add_verifying(seq.residence.slot, drafts);
}

void StepBuilder::add_prompt(Sequence& seq, int rows, std::span<const NewSnapshot> snapshots,
                             std::span<const int> later_snapshots) {
  StepWriter& descriptor = step_.descriptor;
  const int start = seq.residence.computed;
  const int row_of_start = descriptor.shape().rows;
  work_ += rows * row_cost(start);
  inherited_words_ += inherited_words(seq, start);
  StepMember& member = add_member(seq, rows);
  descriptor.add_prompt(seq.residence.slot, start, rows, member.sample != kNoSample,
                        seq.tokens.data());
  std::vector<int> exact;
  for (const auto& [position, blocks] : snapshots) {
    const int slot =
        limits_.first_snapshot_slot(turn_) + static_cast<int>(descriptor.snapshots().size());
    descriptor.add_snapshot(row_of_start + position - start - 1, slot, blocks);
    exact.push_back(position);
  }
  if (limits_.reach > 0) {
    exact.insert(exact.end(), later_snapshots.begin(), later_snapshots.end());
    seq.residence.deep.plan(descriptor, exact, seq.first_output(), limits_.reach);
  }

  const bool pools = seq.pooling != Pooling::kNone;
  const int reported_end = std::min(start + rows, seq.prompt_length - (pools ? 0 : 1));
  if (seq.reports_rows() && reported_end > seq.rows_reported) {
    (pools ? member.pooled : member.scored) = {row_of_start + seq.rows_reported - start,
                                               reported_end - seq.rows_reported};
    seq.rows_reported = reported_end;
  }
}

StepMember& StepBuilder::add_member(Sequence& seq, int rows, int drafts) {
  Residence& home = seq.residence;
  const int end = home.computed + rows;
  const bool draws = end == seq.length() && end < seq.max_length;
  send_tables(step_.descriptor, seq, end + drafts);
  home.computed = end + drafts;
  ++seq.steps_in_flight;
  seq.turns = turn_ + 1;
  if (draws) {
    seq.draws_in_flight += 1 + drafts;
    home.tokens_sent += 1 + drafts;  // The sampler puts them there.
    step_.scores_samples |= seq.settings.logprobs != kNoLogprobs;
    step_.steered |= seq.steered;
    step_.needs_all_logits |=
        step_.steered || step_.scores_samples || !draws_among_best(seq.settings);
  }
  return step_.members.emplace_back(
      StepMember{.id = seq.id,
                 .sample = draws ? step_.descriptor.shape().samples : kNoSample,
                 .drafts = drafts});
}

}  // namespace plait
