#include "backends/conformance/harness/choice.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "backends/conformance/harness/entries.h"
#include "base/format.h"
#include "ops/dummy.h"

namespace plait::conformance {
namespace {

// Those with NaN come last.
constexpr std::array<const char*, kScorePatterns> kPatternNames{
    "random",    "ties",       "equal",         "signed zeros", "ascending", "descending",
    "last bits", "infinities", "all exponents", "some NaN",     "all NaN"};
constexpr int kFirstWithNan = 9;

double score_of(int row, int index) {
  const float unit = dummy_unit(row, index);
  switch (row % kScorePatterns) {
    case 0:
      return unit;
    case 1:
      return std::round(unit * 3.03);
    case 2:
      return -2.5;
    case 3:
      return unit * 0.0F;
    case 4:
      return index - 100;
    case 5:
      return -index;
    case 6:
      return 1 + 0x1p-23 * random_below(row, index, 3000);
    case 7:
      return unit > 0.998F ? INFINITY : unit > 0.99F ? unit : -INFINITY;
    case 8:
      return std::ldexp(unit, random_below(~row, index, 200) - 100);
    case 9:
      return index % 3 == 0 ? std::copysign(NAN, unit) : unit;
    default:
      return NAN;
  }
}

int score_cols(const Choice& choice, const std::vector<int>& positions) {
  const int visible = ceil_div(std::ranges::max(positions) + 1, choice.ratio);
  const int most = choice.candidates > 0 ? choice.candidates * choice.block_size : visible;
  return round_up(std::min(visible, most), kPageTokens);
}

}  // namespace

ChoiceProblem::ChoiceProblem(const Choice& choice, std::vector<int> positions)
    : choice_(choice),
      positions_(std::move(positions)),
      scores_(DType::kF32, static_cast<int>(positions_.size()), score_cols(choice, positions_)),
      blocks_(DType::kI32, scores_.rows(), std::max(choice.candidates, 1)) {
  for (int row = 0; row < scores_.rows(); ++row) {
    const int visible = (positions_[row] + 1) / choice.ratio;
    choose_randomly(blocks_, row, row, ceil_div(visible, choice.block_size), true);
    const auto count = static_cast<int>(eligible(row).size());
    if (count <= choice.kept * (choice.by_blocks ? choice.block_size : 1)) continue;
    for (int i = 0; i < count; ++i) scores_.set(row, i, score_of(row, i));
  }
}

std::vector<int> ChoiceProblem::eligible(int row) const {
  const int visible = (positions_[row] + 1) / choice_.ratio;
  std::vector<int> entries(choice_.candidates > 0 ? 0 : visible);
  std::iota(entries.begin(), entries.end(), 0);
  for (int i = 0; i < choice_.candidates && blocks_.at(row, i) != kNoEntry; ++i) {
    const int first = static_cast<int>(blocks_.at(row, i)) * choice_.block_size;
    for (int entry = first; entry < std::min(visible, first + choice_.block_size); ++entry) {
      entries.push_back(entry);
    }
  }
  return entries;
}

std::vector<int> ChoiceProblem::ranked(int row) const {
  const std::vector<int> entries = eligible(row);
  const int size = choice_.by_blocks ? choice_.block_size : 1;
  std::vector<double> best(ceil_div(entries.size(), size), -INFINITY);
  for (int i = 0; i < std::ssize(entries); ++i)
    best[i / size] = std::fmax(best[i / size], scores_.at(row, i));
  std::vector<int> order(best.size());
  std::iota(order.begin(), order.end(), 0);
  const int pinned = choice_.by_blocks && !order.empty() ? 1 : 0;
  std::rotate(order.begin(), order.end() - pinned, order.end());
  std::stable_sort(order.begin() + pinned, order.end(),
                   [&](int a, int b) { return best[a] > best[b]; });
  if (choice_.by_blocks) return order;
  for (int& index : order) index = entries[index];
  return order;
}

void ChoiceProblem::expect_solved(const Grid& out) const {
  Grid want(DType::kI32, out.rows(), out.cols());
  for (int row = 0; row < out.rows(); ++row) {
    std::vector<int> order = ranked(row);
    const int kept = std::min(static_cast<int>(order.size()), out.cols());
    // With NaN, any eligible ones will do. So those that the op took move to the front.
    if (row % kScorePatterns >= kFirstWithNan && kept > 0) {
      const auto* first = reinterpret_cast<const int32_t*>(out.row(row));
      std::vector<int> taken(first, first + kept);
      std::ranges::sort(taken);
      std::stable_partition(order.begin() + (choice_.by_blocks ? 1 : 0), order.end(),
                            [&](int entry) { return std::ranges::binary_search(taken, entry); });
    }
    std::sort(order.begin(), order.begin() + kept);
    for (int i = 0; i < out.cols(); ++i) want.set(row, i, i < kept ? order[i] : kNoEntry);
  }
  expect_same_bits(out, want, str("out, in a step of {} rows", out.rows()), [&](int row) {
    return str("{}@{} ({})", row, positions_[row], kPatternNames[row % kScorePatterns]);
  });
}

}  // namespace plait::conformance
