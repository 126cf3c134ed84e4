// The ops that ranks need around their exchanges. Attention and experts have cases of their own.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/conformance/harness/entries.h"
#include "backends/conformance/harness/suite.h"

namespace plait::conformance {
namespace {

// Each row has the terms in another order, which decides how many of the ones are lost.
void sums_in_rank_order(Rig& rig) {
  constexpr int kCols = 1032;
  std::vector<double> terms{-0x1p24, 1, 1, 0x1p25, -0x1p24};
  std::ranges::sort(terms);
  Grid values(DType::kBF16, 30, 5 * kCols);
  Grid want(DType::kBF16, values.rows(), kCols);
  for (int row = 0; row < values.rows(); ++row, std::ranges::next_permutation(terms)) {
    for (int col = 0; col < values.cols(); ++col) values.set(row, col, terms[col / kCols]);
    float sum = 0;
    for (const double term : terms) sum += static_cast<float>(term);
    for (int col = 0; col < kCols; ++col) want.set(row, col, sum);
  }
  const DeviceGrid all(rig, values);
  const DeviceGrid out(rig, DType::kBF16, values.rows(), kCols);
  const Stack parts = Stack::of_columns(all.tensor(), 4, kCols);
  rig.run([&] {
    rig.backend().copy_stack({{parts[4]}, {out.tensor()}, kCols});
    rig.backend().sum_stack({parts, out.tensor(), true});
  });
  expect_close(out.read("out"), want, {}, "The sums");
}

void copies_odd_widths(Rig& rig) {
  for (const auto& [each, last] : {std::pair{5, 2}, {1024, 600}}) {
    const Grid values = random_grid(1, DType::kF32, 3 * 7, each);
    const DeviceGrid from(rig, values);
    const DeviceGrid to(rig, DType::kF32, 7, 2 * each + last);
    const Stack parts{from.tensor().row_range(0, 7), 3, 7 * from.tensor().stride * 4};
    rig.run(
        [&] { rig.backend().copy_stack({parts, Stack::of_columns(to.tensor(), 3, each), last}); });
    Grid want(DType::kF32, 7, to.tensor().cols);
    for (int row = 0; row < want.rows(); ++row) {
      for (int col = 0; col < want.cols(); ++col)
        want.set(row, col, values.at(col / each * 7 + row, col % each));
    }
    expect_same_bits(to.read("out"), want, "The copy");
  }
}

// Row 0 is full of ties, and row 1 of NaN.
void keeps_the_best_of_each_span(Rig& rig) {
  constexpr int kFirst = 9;
  constexpr int kTokens = kBestSpan + 40;
  Grid values = random_grid(1, DType::kF32, 3, kTokens, 3);
  for (int col = 0; col < kTokens; ++col) {
    values.set(0, col, std::round(values.at(0, col)) + 0.0);
    if (col % 1000 != 0) values.set(1, col, std::nan(""));
  }
  const DeviceGrid logits(rig, values);
  const DeviceGrid lists(rig, DType::kI32, values.rows(), best_list_words(kTokens + kBestSpan));
  const DeviceGrid out(rig, DType::kF32, values.rows(), kFirst + kTokens + 1);
  rig.run([&] {
    rig.backend().list_best({logits.tensor(), kFirst, lists.tensor()});
    rig.backend().spread_best({lists.tensor(), out.tensor()});
  });
  Grid want(DType::kF32, values.rows(), out.tensor().cols);
  for (int row = 0; row < want.rows(); ++row) {
    const auto logit = [&](int i) { return std::fmin(values.at(row, i), INFINITY); };
    std::vector<int> order(kBestSpan);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), logit);
    order.resize(kBestTokens);
    for (int i = kBestSpan; i < kTokens; ++i) order.push_back(i);
    for (int col = 0; col < want.cols(); ++col) want.set(row, col, -INFINITY);
    for (const int i : order) want.set(row, kFirst + i, logit(i));
  }
  expect_same_bits(out.read("out"), want, "The spread logits");
}

struct Choosing {
  Deal deal;
  int kept = 0;
  int by_blocks = 0;
  int candidates = 0;  // Blocks of 8.
};

// Every rank's choice, merged, against one rank's choice among all. Scores often tie.
Grid choose(Rig& rig, const Choosing& how, Deal deal) {
  constexpr int kEnd = 40000;
  PlacedRows rows(rig, {{1, 2, 7, 8, 100, 1023, 5000, kEnd - 1}, {}, 1});
  Grid blocks(DType::kI32, rows.rows(), std::max(how.candidates, 1));
  for (int row = 0; row < rows.rows(); ++row)
    choose_randomly(blocks, row, row, ceil_div(rows.positions()[row] + 1, 8), true);
  const DeviceGrid candidates(rig, blocks);
  const DeviceGrid ids(rig, DType::kI32, rows.rows(), deal.parts() * how.kept);
  const DeviceGrid merits(rig, DType::kF32, rows.rows(), ids.tensor().cols);
  const DeviceGrid work(rig, DType::kI32, rows.rows(), kEnd);
  const DeviceGrid out(rig, DType::kI32, rows.rows(), how.kept);
  const Stack id_lists = Stack::of_columns(ids.tensor(), deal.parts(), how.kept);
  const Stack merit_lists = Stack::of_columns(merits.tensor(), deal.parts(), how.kept);
  std::vector<DeviceGrid> scores;
  for (deal.part = 0; deal.part < deal.parts(); ++deal.part) {
    Grid own(DType::kF32, rows.rows(), kEnd / deal.parts());
    for (int row = 0; row < own.rows(); ++row) {
      for (int i = 0; i < own.cols(); ++i)
        own.set(row, i, random_below(row, deal.global(i), 300) - 9);
    }
    scores.emplace_back(rig, own);
  }
  rows.run([&] {
    Eligible eligible{
        &rows.batch(), 0, {.deal = deal}, candidates.tensor().col_range(0, how.candidates), 8};
    for (int part = 0; part < deal.parts(); ++part) {
      eligible.keys.deal.part = part;
      rig.backend().choose_entries({eligible, scores[part].tensor(), how.by_blocks, work.tensor(),
                                    id_lists[part], merit_lists[part]});
    }
    rig.backend().merge_choices(
        {eligible, how.by_blocks, id_lists, merit_lists, work.tensor(), out.tensor()});
  });
  return deal.parts() > 1 ? out.read("out") : ids.read("ids");
}

Case merge_choices(const char* name, const Choosing& how) {
  return {"merge_choices", name,
          [=](Rig& rig) {
            expect_same_bits(choose(rig, how, how.deal), choose(rig, how, {}), "The merged choice");
          },
          Case::kKnownAnswer};
}

const Case kCases[] = {
    {"sum_stack", "in_rank_order", sums_in_rank_order, Case::kKnownAnswer},
    {"copy_stack", "odd_widths", copies_odd_widths, Case::kKnownAnswer},
    {"list_best", "ties_and_nan", keeps_the_best_of_each_span, Case::kKnownAnswer},
    merge_choices("two_ranks", {{1}, 512}),
    merge_choices("four_ranks_in_runs_of_candidates", {{2, 1}, 12, 0, 5}),
    merge_choices("blocks_of_two_ranks", {{1, 2}, 5, 8}),
    merge_choices("blocks_of_eight_ranks", {{3}, 2048, 8}),
};

}  // namespace
}  // namespace plait::conformance
