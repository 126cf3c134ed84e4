// A batch and the state of its sequences, for ops that mix positions.
#pragma once

#include <vector>

#include "harness.h"

namespace plait::bench {

// Sequences that all bring `rows` rows, at first positions spread evenly over a range.
struct Load {
  bool prompt = false;
  int seqs = 1;
  int rows = 1;
  int min_start = 0;
  int max_start = 0;
};

class Step {
 public:
  // Repeat a layer's declarations to have copies of its state to rotate among. Blocks are handed
  // out in shuffled order and hold random numbers. Every sequence is sampled, with `settings`.
  Step(Case& owner, const std::vector<StateDecl>& decls, const Load& load,
       const SamplerSettings& settings = {});
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  const Batch* batch() const { return &batch_; }
  const StateLayout& layout() const { return layout_; }

 private:
  StateLayout layout_;
  std::vector<SeqInfo> seqs_;
  Batch batch_;
};

}  // namespace plait::bench
