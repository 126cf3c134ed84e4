#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <numeric>

#include "backends/conformance/harness/compare.h"
#include "backends/conformance/harness/stage.h"
#include "backends/conformance/harness/suite.h"

namespace plait::conformance {
namespace {

// An FP32 sum of up to 2¹⁸ positive terms, in whatever order, beside logprobs of a few units.
constexpr Tolerance kLogprobs{.mean = 0x1p-17, .peak = 0x1p-15};

// Gives two grids with a row for each score: {token, rank, top_count, top tokens}, and {logprob,
// top logprobs}. Entries that a score does not report are -1 and 0.
std::vector<Grid> run_score(Rig& rig, Stage& stage, const Grid& logits, int first_prompt_row,
                            int padding = 0) {
  const int rows = logits.rows();
  const DeviceGrid input(rig, logits, logits.cols() % 4 == 0 ? Rows::kAligned : Rows::kUnaligned);
  auto* on_device = rig.array<TokenScore>(rows + 1);
  stage.run_step(
      [&] { rig.backend().score({&stage.batch(), input.tensor(), first_prompt_row, on_device}); },
      padding, padding > 0 ? Launch::kFromGraph : Launch::kDirect);
  expect_same_bits(input.read("logits"), logits, "The logits changed");
  std::vector<TokenScore> scores(rows + 1);
  rig.download(scores.data(), on_device, scores.size() * sizeof(TokenScore));
  EXPECT_EQ(scores.back().actual.token, -1) << "Written past the last score.";

  Grid ids(DType::kI32, rows, 3 + kMaxTopLogprobs);
  Grid logprobs = random_grid(0, DType::kF32, rows, 1 + kMaxTopLogprobs, 0);
  for (int row = 0; row < rows; ++row) {
    const TokenScore& score = scores[row];
    ids.set(row, 0, score.actual.token);
    ids.set(row, 1, score.rank);
    ids.set(row, 2, score.top_count);
    if (score.top_count >= 0) logprobs.set(row, 0, score.actual.logprob);
    for (int i = 0; i < std::min(score.top_count, kMaxTopLogprobs); ++i) {
      ids.set(row, 3 + i, score.top[i].token);
      logprobs.set(row, 1 + i, score.top[i].logprob);
    }
  }
  return {ids, logprobs};
}

// Rows 0 and 1 of every three are tied in many places, and have NaN and −∞ at ids that are odd.
Grid random_logits(int rows, int vocabulary) {
  Grid logits = random_grid(1, DType::kF32, rows, vocabulary, 4);
  for (int row = 0; row < rows; ++row) {
    for (int col = 0; col < vocabulary; ++col) {
      const double x = logits.at(row, col);
      logits.set(row, col, row % 3 == 2 ? x + 100 : std::round(4 * x) / 4);
      if (row % 3 == 2 || vocabulary < 100 || col % 50 != 1) continue;
      logits.set(row, col, row % 3 == 0 ? std::nan("") : -std::numeric_limits<double>::infinity());
    }
  }
  return logits;
}

std::vector<int32_t> even_tokens(uint64_t seed, int count, int vocabulary) {
  std::vector<int32_t> tokens(count);
  for (int i = 0; i < count; ++i) tokens[i] = random_below(seed, i, vocabulary) / 2 * 2;
  return tokens;
}

constexpr int kAsked[] = {kMaxTopLogprobs, 0, kNoLogprobs, 1, 5};

// The first `count` sequences generate, beside `padding` others.
std::vector<Grid> score_generated(Rig& rig, const Grid& logits, int count, int padding) {
  Stage stage(rig, {.slots = count, .max_tokens = 8});
  for (int i = 0; i < count; ++i) {
    const int slot = count - 1 - i;
    stage.writer().patch(SlotTable::kTokens, slot, 0, even_tokens(i, 8, logits.cols()));
    stage.writer().patch_settings(
        slot, {.temperature = 0.5F, .top_k = 2, .logprobs = kAsked[i % 5], .prompt_logprobs = 3});
    stage.writer().add_prompt(slot, 0, 1 + i % 4, false);
  }
  stage.run_step([] {});
  for (int i = 0; i < count; ++i) stage.writer().add_generating(count - 1 - i, 1, true);
  std::vector<int> rows(count + padding);
  std::iota(rows.begin(), rows.begin() + count, 0);
  return run_score(rig, stage, logits.pick(rows), -1, padding);
}

// The scored rows start in the middle of a prompt, and run through several more.
std::vector<Grid> score_prompts(Rig& rig, const Grid& logits) {
  const int prompts = logits.rows() / 3 + 2;
  Stage stage(rig, {.slots = prompts, .max_tokens = 70});
  for (int slot = 0; slot < prompts; ++slot) {
    stage.writer().patch(SlotTable::kTokens, slot, 0, even_tokens(slot, 70, logits.cols()));
    stage.writer().patch_settings(slot, {.logprobs = 2, .prompt_logprobs = kAsked[slot % 5]});
    stage.writer().add_prompt(slot, slot % 2 * kPageTokens, 3, slot % 2 == 0);
  }
  return run_score(rig, stage, logits, 1);
}

Case score(const char* name, int vocabulary, int rows) {
  return {"score", name, [=](Rig& rig) {
            const Grid logits = random_logits(rows, vocabulary);
            const auto both = [&](Rig& on) {
              std::vector<Grid> grids = score_generated(on, logits, rows, 2);
              for (Grid& grid : score_prompts(on, logits)) grids.push_back(std::move(grid));
              return grids;
            };
            const std::vector<Grid> want = on_reference(both);
            const std::vector<Grid> got = both(rig);
            for (const size_t i : {0, 2}) {
              const std::string kind = i == 0 ? "Generated rows' " : "Prompt rows' ";
              expect_same_bits(got[i], want[i], kind + "{token, rank, top_count, top tokens}");
              expect_close(got[i + 1], want[i + 1], kLogprobs, kind + "{logprob, top logprobs}");
            }
            expect_same_bits(score_generated(rig, logits, 1, 0)[1], got[1].pick(std::vector{0}),
                             "Logprobs alone against in a batch");
          }};
}

void known_values(Rig& rig) {
  Grid logits(DType::kF32, 1, 4);
  int col = 0;
  for (const double odds : {1, 2, 5, 2}) logits.set(0, col++, std::log(odds));
  Stage stage(rig, {.slots = 1, .max_tokens = 2});
  stage.writer().patch(SlotTable::kTokens, 0, 0, std::vector{0, 3});
  stage.writer().patch_settings(0, {.logprobs = 10});
  stage.writer().add_prompt(0, 0, 1, true);
  const auto grids = run_score(rig, stage, logits, -1);
  col = 0;
  for (const int id : {3, 2, 4, 2, 1, 3, 0}) EXPECT_EQ(grids[0].at(0, col++), id);
  col = 0;
  for (const double p : {0.2, 0.5, 0.2, 0.2, 0.1}) {
    EXPECT_NEAR(grids[1].at(0, col++), std::log(p), kLogprobs.peak);
  }
}

const Case kCases[] = {
    score("vocabulary5", 5, 15),
    score("vocabulary257", 257, 130),
    score("vocabulary49152", 49152, 15),
    score("large_vocabulary248320", 248320, 15),
    {"score", "known_values", known_values, Case::kKnownAnswer},
};

}  // namespace
}  // namespace plait::conformance
