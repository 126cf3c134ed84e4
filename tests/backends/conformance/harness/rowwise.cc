#include "backends/conformance/harness/rowwise.h"

#include <gtest/gtest.h>

#include <numeric>

#include "backends/conformance/harness/suite.h"
#include "base/format.h"

namespace plait::conformance {
namespace {

struct Outcome {
  std::vector<Grid> operands;
  size_t scratch_bytes;
};

Outcome run_on_rows(Rig& rig, const RowwiseOp& op, const RowwiseOp::Call& call,
                    std::span<const int> picks, Launch launch = Launch::kDirect) {
  std::vector<DeviceGrid> grids;
  std::vector<Tensor> tensors;
  for (const Operand& operand : op.operands) {
    grids.emplace_back(rig, operand.values.pick(picks), operand.alignment);
    tensors.push_back(grids.back().tensor());
  }
  Outcome outcome{.scratch_bytes = rig.run([&] { call(tensors); }, launch)};
  for (size_t i = 0; i < grids.size(); ++i) {
    outcome.operands.push_back(grids[i].read(op.operands[i].name));
  }
  return outcome;
}

bool expect_same_rows(const RowwiseOp& op, const Outcome& got, const Outcome& want,
                      std::span<const int> picks, const std::string& what) {
  bool same = true;
  for (size_t i = 0; i < op.operands.size(); ++i) {
    same &= expect_same_bits(got.operands[i], want.operands[i].pick(picks),
                             op.operands[i].name + ", " + what);
  }
  return same;
}

}  // namespace

std::vector<Grid> check_rowwise(Rig& rig, const RowwiseOp& op) {
  std::vector<int> all(op.operands[0].values.rows());
  std::iota(all.begin(), all.end(), 0);
  const auto expected = on_reference(
      [&](Rig& judge) { return run_on_rows(judge, op, op.load(judge).op, all).operands; });

  const RowwiseOp::Calls calls = op.load(rig);
  const Outcome first = run_on_rows(rig, op, calls.op, all);
  for (size_t i = 0; i < op.operands.size(); ++i) {
    const Operand& operand = op.operands[i];
    if (!operand.tolerance) {
      expect_same_bits(first.operands[i], operand.values, operand.name + ", an input, changed");
    } else if (operand.judged) {
      expect_close(first.operands[i], expected[i], *operand.tolerance,
                   operand.name + " against the reference");
    }
  }
  if (calls.composition) {
    expect_same_rows(op, first, run_on_rows(rig, op, calls.composition, all), all,
                     "fused against composed");
  }

  // A few reports show the pattern, and the list shows which kernels have it.
  constexpr size_t kMaxReports = 2;
  std::vector<int> failed;
  size_t scratch_bytes = 0;
  for (const int rows : op.row_counts) {
    if (rows > op.max_rows) break;
    std::vector<int> picks(rows);
    for (int row = 0; row < rows; ++row) {
      picks[row] = random_below(rows, row, static_cast<int>(all.size()));
    }
    const Launch launch = rows == 2 || rows == 64 ? Launch::kFromGraph : Launch::kDirect;
    const Outcome outcome = run_on_rows(rig, op, calls.op, picks, launch);
    EXPECT_GE(outcome.scratch_bytes, scratch_bytes) << "Scratch shrinks at " << rows << " rows.";
    scratch_bytes = outcome.scratch_bytes;
    bool same = true;
    if (failed.size() < kMaxReports) {
      same = expect_same_rows(op, outcome, first, picks,
                              str("bits in a batch of {} against one of {}", rows, all.size()));
    } else {
      for (size_t i = 0; i < op.operands.size(); ++i) {
        same &= outcome.operands[i] == first.operands[i].pick(picks);
      }
    }
    if (!same) failed.push_back(rows);
  }
  EXPECT_TRUE(failed.empty()) << "Bits differ at these row counts: "
                              << testing::PrintToString(failed);
  return first.operands;
}

}  // namespace plait::conformance
