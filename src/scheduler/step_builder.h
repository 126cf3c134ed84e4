// Fills one StepPlan, and knows how much more it can take.
#pragma once

#include <span>

#include "scheduler/plan.h"
#include "scheduler/sequence.h"

namespace plait {

class StepBuilder {
 public:
  // Empties the plan.
  // `turn` counts the earlier steps that were not empty.
  StepBuilder(StepPlan& step, const StepLimits& limits, uint64_t number, uint64_t turn);

  // How many rows of a prompt fit from `start` on, within `share` of the step. A prompt is split
  // only on page boundaries, where chunked recurrences keep their bits.
  int prompt_rows_that_fit(const Sequence& seq, int start, double share = 1) const;

  // Generating sequences must come first. All move the sequence on.
  void add_generating(Sequence& seq, int rows);
  void add_verifying(Sequence& seq, int drafts);
  // `later_snapshots` are the positions of those that later steps are likely to take.
  void add_prompt(Sequence& seq, int rows, std::span<const NewSnapshot> snapshots,
                  std::span<const int> later_snapshots);

  std::vector<BlockCopy>& copies() { return step_.copies; }

 private:
  double row_cost(int position) const;
  StepMember& add_member(Sequence& seq, int rows, int drafts = 0);

  StepPlan& step_;
  const StepLimits& limits_;
  uint64_t turn_;
  double work_ = 0;  // In rows at position 0.
  int inherited_words_ = 0;
};

}  // namespace plait
