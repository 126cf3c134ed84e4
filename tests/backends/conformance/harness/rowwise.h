// The checks for an op whose rows do not mix.
#pragma once

#include <optional>

#include "backends/conformance/harness/compare.h"
#include "backends/conformance/harness/rig.h"

namespace plait::conformance {

// A tensor argument. All of an op's operands have the same number of rows.
struct Operand {
  std::string name;
  Grid values;                         // Before the op: poison, for a pure output.
  std::optional<Tolerance> tolerance;  // Absent for an input, which must be left as it is.
  Rows alignment = Rows::kAligned;
  bool judged = true;  // Otherwise an output need only keep its bits.
};

struct RowwiseOp {
  using Call = std::function<void(std::span<const Tensor>)>;
  struct Calls {
    Call op;
    Call composition;  // A fused op's default.
  };

  std::vector<Operand> operands;
  // Loads the op's weights.
  std::function<Calls(Rig&)> load;
  int max_rows = 1100;
  std::vector<int> row_counts = {1, 2, 3, 4, 5, 8, 9, 17, 33, 64, 65, 130, 300, 1100};
};

// For the ops of DeepSeek's family.
inline std::vector<int> microscaled_row_counts() {
  return {1, 2, 3, 4, 5, 6, 7, 8, 9, 17, 33, 64, 65, 130, 200, 700};
}

// Judges the operands' rows by the reference, and by the composition's bits. Then runs batches of
// every size that might choose another kernel, made of those rows in random order, and expects the
// same bits. So every row of every batch is checked, while the reference computes only a few.
// Returns the operands as the op left them.
std::vector<Grid> check_rowwise(Rig& rig, const RowwiseOp& op);

}  // namespace plait::conformance
