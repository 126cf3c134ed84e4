// What chooses the records that each row attends to, in bounded memory.
#pragma once

#include "models/deepseek/compressor.h"

namespace plait::deepseek {

// What indexers leave for the layers above them, within one pass.
struct Choices {
  Tensor selection;   // I32 [rows, selected]
  Tensor candidates;  // I32 [rows, candidate blocks]
};

class Indexer {
 public:
  Indexer(const Parts& parts, const std::string& module, const DeepSeekLayer& layer,
          const Records& records, const float* frequencies);

  // `q` is the product of its wq_b, and is overwritten.
  void forward(const Pass& pass, Tensor x, Tensor q, const Choices& choices) const;

 private:
  // The most entries that a row can choose from, if its position is below `end`.
  int most_eligible(int end) const;
  void choose(Backend& backend, ScoreEntriesArgs slab, Tensor work, const Choices& all) const;
  void choose_together(Backend& backend, ChooseEntriesArgs args) const;

  Group context_;
  DeepSeekLayer layer_;
  Records records_;
  const float* frequencies_;
  Matrix head_weights_;
  int block_size_;
  int candidate_entries_;
};

}  // namespace plait::deepseek
