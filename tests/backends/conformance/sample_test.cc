#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <numeric>

#include "backends/conformance/harness/compare.h"
#include "backends/conformance/harness/stage.h"
#include "backends/conformance/harness/suite.h"

namespace plait::conformance {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

struct Request {
  SamplerSettings settings;
  int position = 2;  // Of the token to draw. At least 2.
};

enum class Kind : uint8_t { kPadded, kMixed };

// Draws one token for each request, from its row of `logits`. A padded step runs from a graph. In a
// mixed one, later requests end prompts, with unsampled prompts between them.
Grid draw(Rig& rig, const Grid& logits, std::span<const Request> requests, Kind kind) {
  constexpr int kMaxTokens = 16;
  const int count = logits.rows();
  const int generating = kind == Kind::kPadded ? count : count / 2;
  const int padding = kind == Kind::kPadded ? 2 : 0;
  const auto slot = [&](int i) { return count - 1 - i; };
  Stage stage(rig, {.slots = 2 * count, .max_tokens = kMaxTokens});
  StepWriter& writer = stage.writer();
  if (generating > 0) {
    for (int i = 0; i < generating; ++i)
      writer.add_prompt(slot(i), 0, requests[i].position - 1, false);
    stage.run_step([] {});
  }
  for (int i = 0; i < count; ++i) {
    writer.patch_settings(slot(i), requests[i].settings);
    if (i < generating) {
      writer.add_generating(slot(i), 1, true);
    } else {
      writer.add_prompt(count + i, 0, 3, false);
      writer.add_prompt(slot(i), 0, requests[i].position, true);
    }
  }

  std::vector<int> rows(count + padding);
  std::iota(rows.begin(), rows.begin() + count, 0);
  const Grid padded_logits = logits.pick(rows);
  const DeviceGrid input(rig, padded_logits,
                         logits.cols() % 4 == 0 ? Rows::kAligned : Rows::kUnaligned);
  const DeviceGrid tokens(rig, DType::kI32, 1, count + padding);
  stage.run_step(
      [&] {
        rig.backend().sample({&stage.batch(), input.tensor(), tokens.tensor().row<int32_t>()});
      },
      padding, kind == Kind::kPadded ? Launch::kFromGraph : Launch::kDirect);
  expect_same_bits(input.read("logits"), padded_logits, "The logits changed");

  const Grid drawn = tokens.read("tokens");
  Grid result(DType::kI32, count, 1);
  Grid history = random_grid(0, DType::kI32, 2 * count, kMaxTokens, 0);
  const Grid written = rig.download(stage.slots().tokens, DType::kI32, 2 * count, kMaxTokens);
  for (int i = 0; i < count; ++i) {
    const double token = written.at(slot(i), requests[i].position);
    bool sound = true;
    for (int col = 0; col < logits.cols(); ++col) sound &= logits.at(i, col) < kInfinity;
    EXPECT_EQ(drawn.at(0, i), sound ? token : kUnsoundDraw) << "Row " << i;
    result.set(i, 0, token);
    history.set(slot(i), requests[i].position, token);
  }
  expect_same_bits(written, history, "The token history, by slot and position");
  for (int i = count; i < count + padding; ++i)
    EXPECT_EQ(drawn.at(0, i), -1) << "A padding row drew.";
  return result;
}

constexpr SamplerSettings kSettings[] = {
    {.temperature = 0},
    {.temperature = 1},
    {.temperature = 0.7F, .top_k = 20, .top_p = 0.8F},
    {.temperature = 1, .top_p = 0.95F},
    {.temperature = 1.5F, .top_k = 3},
    {.temperature = 1, .min_p = 0.05F},
    {.temperature = 2, .top_k = 5000, .top_p = 0.5F},
    {.temperature = 1.2F, .top_k = 50, .top_p = 0.7F, .min_p = 0.2F},
    {.temperature = 0.01F, .top_p = 0.1F},
    {.temperature = 100, .top_k = 1 << 30, .top_p = 0.3F},
    {.temperature = 0, .top_k = 7, .top_p = 0.5F, .min_p = 0.5F},
};

// Every setting meets flat, peaked and heavily tied logits, with NaN and −∞ among them.
Case against_reference(const char* name, int vocabulary, int count) {
  return {"sample", name, [=](Rig& rig) {
            Grid logits = random_grid(1, DType::kF32, count, vocabulary);
            std::vector<Request> requests;
            for (int row = 0; row < count; ++row) {
              requests.push_back({kSettings[row % std::size(kSettings)], 2 + row % 13});
              requests.back().settings.key = keyed_bits(2, row);
              for (int col = 0; col < vocabulary; ++col) {
                const double x = logits.at(row, col);
                const double shaped[] = {x - 40, std::log(1.7321 - x) * -1.5, std::round(3 * x)};
                const int hole = col > 0 ? random_below(row, col, 50) : 2;
                logits.set(row, col, hole == 0 ? kNaN : hole == 1 ? -kInfinity : shaped[row % 3]);
              }
            }
            const Grid want = on_reference([&](Rig& judge) {
              return std::vector{draw(judge, logits, requests, Kind::kMixed)};
            })[0];
            const auto name_row = [](int row) {
              return std::to_string(row) + " (settings " +
                     std::to_string(row % std::size(kSettings)) + ")";
            };
            expect_same_bits(draw(rig, logits, requests, Kind::kMixed), want, "Tokens, mixed",
                             name_row);
            expect_same_bits(draw(rig, logits, requests, Kind::kPadded), want, "Tokens, padded",
                             name_row);
            for (const int row : {0, 1, 2, 3}) {
              expect_same_bits(draw(rig, logits.pick({&row, 1}), {&requests[row], 1}, Kind::kMixed),
                               want.pick({&row, 1}),
                               "The token of row " + name_row(row) + ", alone");
            }
          }};
}

// Draws many times from `logits`, which are spread out over a vocabulary that is otherwise −∞, and
// expects each token in proportion to `odds`.
Case frequencies(const char* name, const std::vector<double>& logits,
                 const SamplerSettings& settings, const std::vector<double>& odds) {
  const auto body = [=](Rig& rig) {
    constexpr int kDraws = 2048;
    constexpr int kBatch = 512;
    constexpr int kSpacing = 37;
    const auto choices = static_cast<int>(logits.size());
    Grid rows(DType::kF32, kBatch, choices * kSpacing);
    for (int row = 0; row < kBatch; ++row) {
      for (int col = 0; col < rows.cols(); ++col) {
        rows.set(row, col, col % kSpacing == 0 ? logits[col / kSpacing] : -kInfinity);
      }
    }
    std::vector<int> counts(choices);
    for (int round = 0; round < kDraws / kBatch; ++round) {
      std::vector<Request> requests(kBatch, {settings, 2 + round});
      for (int i = 0; i < kBatch; ++i) requests[i].settings.key = keyed_bits(3, i);
      const Grid tokens = draw(rig, rows, requests, Kind::kPadded);
      for (int i = 0; i < kBatch; ++i) {
        const auto token = static_cast<int>(tokens.at(i, 0));
        ASSERT_TRUE(token >= 0 && token < rows.cols() && token % kSpacing == 0) << "Drew " << token;
        ++counts[token / kSpacing];
      }
    }
    for (int i = 0; i < choices; ++i) {
      const double p = odds[i] / std::reduce(odds.begin(), odds.end());
      EXPECT_NEAR(counts[i], kDraws * p, 4 * std::sqrt(kDraws * p * (1 - p)))
          << "Choice " << i << " of " << testing::PrintToString(counts);
    }
  };
  return {"sample", name, body, Case::kKnownAnswer};
}

void always_in_range(Rig& rig) {
  constexpr int kVocabulary = 1000;
  constexpr int kRows = 4 * std::size(kSettings);
  Grid logits = random_grid(1, DType::kF32, kRows, kVocabulary);
  std::vector<Request> requests;
  for (int row = 0; row < kRows; ++row) {
    requests.push_back({kSettings[row / 4]});
    const double values[] = {kNaN, -kInfinity, kInfinity, 3e38};
    for (int col = 0; col < kVocabulary; ++col) {
      if (row % 4 < 2 || col % 7 == 3) logits.set(row, col, values[row % 4]);
    }
  }
  const Grid tokens = draw(rig, logits, requests, Kind::kPadded);
  for (int row = 0; row < kRows; ++row) {
    EXPECT_TRUE(tokens.at(row, 0) >= 0 && tokens.at(row, 0) < kVocabulary)
        << "Row " << row << " drew " << tokens.at(row, 0);
  }
}

// Even rows have one unsound logit, each in another place. `draw` checks what is reported.
void reports_one_unsound_logit(Rig& rig) {
  constexpr int kVocabulary = 70001;
  constexpr int kRows = 2 * std::size(kSettings);
  Grid logits = random_grid(1, DType::kF32, kRows, kVocabulary);
  std::vector<Request> requests;
  for (int row = 0; row < kRows; ++row) {
    requests.push_back({kSettings[row / 2]});
    const double odd = row % 2 == 1 ? -kInfinity : row % 4 == 0 ? kNaN : kInfinity;
    logits.set(row, row / 2 * (kVocabulary - 1) / (kRows / 2 - 1), odd);
  }
  draw(rig, logits, requests, Kind::kPadded);
}

const std::vector<double> kLogits{std::log(2), std::log(8), 0, std::log(5), std::log(4)};

const Case kCases[] = {
    against_reference("vocabulary5", 5, 66),
    against_reference("vocabulary257", 257, 330),
    against_reference("vocabulary49152", 49152, 33),
    against_reference("large_vocabulary248320", 248320, 33),
    frequencies("softmax", kLogits, {.temperature = 1}, {2, 8, 1, 5, 4}),
    frequencies("temperature", kLogits, {.temperature = 0.5F}, {4, 64, 1, 25, 16}),
    frequencies("top_k", kLogits, {.temperature = 1, .top_k = 3}, {0, 8, 0, 5, 4}),
    frequencies("top_p", kLogits, {.temperature = 1, .top_p = 0.7F}, {0, 8, 0, 5, 4}),
    frequencies("min_p", kLogits, {.temperature = 1, .min_p = 0.55F}, {0, 8, 0, 5, 0}),
    frequencies("top_p_after_top_k", kLogits, {.temperature = 1, .top_k = 3, .top_p = 0.7F},
                {0, 8, 0, 5, 0}),
    frequencies("top_p_after_min_p", kLogits, {.temperature = 1, .top_p = 0.7F, .min_p = 0.4F},
                {0, 8, 0, 5, 0}),
    frequencies("tiny_top_p", kLogits, {.temperature = 1, .top_p = 1e-9F}, {0, 1, 0, 0, 0}),
    frequencies("greedy_ties", {1, 2, 2, 2}, {}, {0, 1, 0, 0}),
    frequencies("top_k_ties", {1, 1, 1, 1}, {.temperature = 1, .top_k = 3}, {1, 1, 1, 0}),
    frequencies("top_p_ties", {1, 1, 1, 1}, {.temperature = 1, .top_p = 0.5F}, {1, 1, 0, 0}),
    frequencies("min_p_ties", {1, 0, 1, 1}, {.temperature = 1, .min_p = 1}, {1, 0, 1, 1}),
    frequencies("signed_zeros_tie", {-1, -0.0, 0.0}, {.temperature = 1, .top_k = 1}, {0, 1, 0}),
    frequencies("nan_is_never_drawn", {kNaN, -5, kNaN, -5}, {.temperature = 1}, {0, 1, 0, 1}),
    frequencies("greedy_skips_nan", {kNaN, -5, kNaN, -6}, {}, {0, 1, 0, 0}),
    {"sample", "always_in_range", always_in_range, Case::kKnownAnswer},
    {"sample", "reports_one_unsound_logit", reports_one_unsound_logit, Case::kKnownAnswer},
};

}  // namespace
}  // namespace plait::conformance
