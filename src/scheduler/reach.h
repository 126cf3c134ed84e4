// Which of a prompt's rows a model's upper layers must run. See ModelInfo::reach.
#pragma once

#include <span>

#include "ops/step.h"

namespace plait {

// The latest unbroken run of rows that those layers have seen.
class DeepRun {
 public:
  // At the start of a prompt, or at a snapshot.
  explicit DeepRun(int position) : end_(position) {}

  // The least position after `start` at which the state can be made exact.
  int first_exact(int start, int reach) const {
    return end_ < start ? start + reach : since_ == 0 ? 0 : since_ + reach;
  }

  // Tells `step` the runs of its last prompt. The state is wanted at each of the ascending
  // `positions`, and all rows' outputs are wanted from `first_output` on.
  void plan(StepWriter& step, std::span<const int> positions, int first_output, int reach);

 private:
  int since_ = 0;  // 0 if nothing is missing before it.
  int end_;
};

}  // namespace plait
