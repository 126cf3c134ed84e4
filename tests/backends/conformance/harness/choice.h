// Scores for choose_entries, and what it must make of them.
#pragma once

#include <vector>

#include "backends/conformance/harness/grid.h"

namespace plait::conformance {

struct Choice {
  int kept = 0;
  int ratio = 1;
  int candidates = 0;  // The blocks that a row may choose from. 0 is all.
  int block_size = 8;
  bool by_blocks = false;
};

// Rows take the patterns in turn: ties, infinities, NaN and so on.
inline constexpr int kScorePatterns = 11;

class ChoiceProblem {
 public:
  // A padding row's position is negative.
  ChoiceProblem(const Choice& choice, std::vector<int> positions);

  // Poison wherever score_entries need not write.
  const Grid& scores() const { return scores_; }
  const Grid& blocks() const { return blocks_; }

  void expect_solved(const Grid& out) const;

 private:
  std::vector<int> eligible(int row) const;
  // What the row chooses among, with the best first.
  std::vector<int> ranked(int row) const;

  Choice choice_;
  std::vector<int> positions_;
  Grid scores_;
  Grid blocks_;
};

}  // namespace plait::conformance
