// The ops of ops/indexer.h.
#include <gtest/gtest.h>

#include <algorithm>

#include "backends/conformance/harness/choice.h"
#include "backends/conformance/harness/entries.h"
#include "backends/conformance/harness/suite.h"
#include "backends/conformance/harness/tolerances.h"

namespace plait::conformance {
namespace {

using Layout = PlacedRows::Layout;

constexpr StateDecl kOtherPages{.unit_bytes = 12};

Grid turn(Rig& rig, const Layout& layout, const Grid& q, Rounding rounding, bool turns = true) {
  PlacedRows rows(rig, layout);
  const DeviceGrid grid(rig, q);
  const float* turning = frequencies(rig, turns);
  rows.run([&] { rig.backend().turn_queries({&rows.batch(), grid.tensor(), turning, rounding}); });
  return grid.read("q");
}

Case turn_queries(const char* name, int heads, int prompt_rows) {
  return {
      "turn_queries", name, [=](Rig& rig) {
        const std::vector<int> generating{1, 2, 63, 4097, 1'048'575};
        const Layout mixed{generating, {{0, prompt_rows}, {1'000'000, 1'000'009}}};
        const RowNamer name_row = PlacedRows(rig, mixed).namer();
        const Grid q = awkward_values(1, 5 + prompt_rows + 9, heads * kIndexWidth);
        const auto want = on_reference(
            [&](Rig& judge) { return std::vector{turn(judge, mixed, q, Rounding::kNone)}; });
        const Grid got = turn(rig, mixed, q, Rounding::kNone);
        expect_close(got, want[0], kScalarMath, "q against the reference", name_row);
        expect_rounded(turn(rig, mixed, q, Rounding::kF4), got, Rounding::kF4, "The rounded q",
                       name_row);
        expect_rounded(turn(rig, mixed, q, Rounding::kF4, false), q, Rounding::kF4,
                       "The rounded q, at frequency 0,", name_row);
        expect_same_bits(
            turn(rig, {generating, {}, 3}, q.pick_range(0, 8), Rounding::kNone).pick_range(0, 5),
            got.pick_range(0, 5), "Bits in a padded step", name_row);
        expect_same_bits(turn(rig, {{1}}, q.pick_range(0, 1), Rounding::kNone),
                         got.pick_range(0, 1), "Bits alone", name_row);
      }};
}

struct Scoring {
  int heads = 0;
  Rounding rounding = Rounding::kNone;
  int ratio = 1;
  bool exact_keys = true;  // They are neither normalised nor turned.
  int blocks = 0;
  int block_size = 8;
  int enough = 0;
  int slab_rows = 8192;

  PagedEntries keys(const Stage& stage) const {
    return {{kIndexWidth, rounding}, ratio, stage.layout().paged(1)};
  }
  std::vector<StateDecl> decls() const {
    return {kOtherPages, PagedEntries{{kIndexWidth, rounding}, ratio}.state(), kOtherPages};
  }
  int visible(int position) const { return (position + 1) / ratio; }
  int eligible(int position) const {
    const int last_block = (visible(position) - 1) % block_size + 1;
    return blocks == 0 ? visible(position)
                       : std::min(visible(position), (blocks - 1) * block_size + last_block);
  }
  int defined(int position) const { return eligible(position) > enough ? eligible(position) : 0; }
  int score_cols(int end) const {
    const int all = ceil_div(end, ratio);
    return round_up(blocks > 0 ? std::min(all, blocks * block_size) : all, kPageTokens);
  }

  // Heads' weights have both signs, so a score may cancel, and rows are partly empty. The size is
  // therefore that of all rows, which is at least a quarter of the terms'.
  Tolerance tolerance() const {
    Tolerance sums = (product_tolerance({.cols = kIndexWidth + heads}, false)) * 4;
    sums.across_rows = true;
    return exact_keys ? sums : sums + carried_through(rounding, kScalarMath);
  }

  // The queries, the heads' weights, and any candidate blocks.
  std::vector<SideInput> sides() const {
    std::vector<SideInput> list{
        drawn_from(rounded(random_activations(2, 61, heads * kIndexWidth), rounding)),
        drawn_from(random_grid(3, DType::kF32, 127, heads))};
    if (blocks == 0) return list;
    list.emplace_back([*this](std::span<const Place> places) {
      Grid chosen(DType::kI32, static_cast<int>(places.size()), blocks);
      for (int row = 0; row < chosen.rows(); ++row) {
        choose_randomly(chosen, row, places[row].key(),
                        ceil_div(visible(places[row].position), block_size), true);
      }
      return chosen;
    });
    return list;
  }

  void score(Rig& rig, const Stage& stage, std::span<const Tensor> sides, Tensor scores) const {
    for_each_slab(stage.batch(), slab_rows, [&](int first, int rows) {
      Eligible eligible{&stage.batch(), first, keys(stage)};
      if (blocks > 0) {
        eligible.blocks = sides[2].row_range(first, rows);
        eligible.block_size = block_size;
      }
      rig.backend().score_entries({eligible, sides[0].row_range(first, rows),
                                   sides[1].row_range(first, rows), enough,
                                   scores.row_range(first, rows)});
    });
  }
};

// This also checks how store_entries keeps index keys.
Case score_entries(const char* name, const Scoring& scoring,
                   const Scenario& scenario = entry_edges(300)) {
  return {"score_entries", name, [=](Rig& rig) {
            int end = 0;
            for (const Sequence& sequence : scenario.sequences) {
              end = std::max(end, sequence.prompt + sequence.generated + kMaxDrafts);
            }
            const auto load = [&](Rig& on) {
              const Norm norm = scoring.exact_keys ? Norm() : random_norm(on, 4, kIndexWidth);
              const float* turning = frequencies(on, !scoring.exact_keys);
              return [=, &on](const Mixer::Step& step) {
                on.backend().store_entries(
                    {&step.batch, step.x, norm, turning, scoring.keys(step.stage)});
                scoring.score(on, step.stage, step.sides, step.out);
              };
            };
            check_mixer(rig,
                        {.decls = scoring.decls(),
                         .own = {1},
                         .input_cols = kIndexWidth,
                         .output_cols = scoring.score_cols(end),
                         .tolerance = scoring.tolerance(),
                         .load = load,
                         .sides = scoring.sides(),
                         .output_dtype = DType::kF32,
                         .defined_cols = [&](int position) { return scoring.defined(position); }},
                        scenario);
          }};
}

// Only stores the keys of `context` tokens. Gives the scores of a last chunk, and then those of
// three rows that are replayed.
std::vector<Grid> score_after(Rig& rig, const Scoring& scoring, int context, int last_chunk) {
  constexpr int kChunk = 4096;
  const int end = context + last_chunk + 3;
  Stage stage(rig, {.slots = 2, .max_tokens = end + 1, .blocks = end / kPageTokens + 1},
              scoring.decls());
  const DeviceGrid keys(rig, random_activations(1, kChunk + end / kChunk + 1, kIndexWidth));
  const float* still = frequencies(rig, false);
  const auto store = [&](int start, int rows) {
    rig.backend().store_entries({&stage.batch(),
                                 keys.tensor().row_range(start / kChunk, rows),
                                 {},
                                 still,
                                 scoring.keys(stage)});
  };
  stage.give_pages(1, end);
  for (int start = 0; start < context; start += kChunk) {
    const int rows = std::min(kChunk, context - start);
    stage.writer().add_prompt(1, start, rows, false);
    stage.run_step([&] { store(start, rows); });
  }

  const auto score = [&](int start, int rows) {
    std::vector<Place> places(rows);
    for (int row = 0; row < rows; ++row) places[row] = {0, start + row};
    std::vector<DeviceGrid> grids;
    std::vector<Tensor> sides;
    for (const SideInput& make : scoring.sides())
      sides.push_back(grids.emplace_back(rig, make(places)).tensor());
    const DeviceGrid scores(rig, DType::kF32, rows, scoring.score_cols(end));
    stage.run_step([&] {
      store(start, rows);
      scoring.score(rig, stage, sides, scores.tensor());
    });
    Grid values = scores.read("scores");
    for (int row = 0; row < rows; ++row) values.clear(row, scoring.defined(start + row));
    return values;
  };
  stage.writer().add_prompt(1, context, last_chunk, true);
  const Grid of_prompt = score(context, last_chunk);
  stage.writer().add_generating(1, 3, true);
  return {of_prompt, score(context + last_chunk, 3)};
}

Case score_far(const char* name, const Scoring& scoring, int context, int last_chunk) {
  return {"score_entries", name, [=](Rig& rig) {
            const auto want = on_reference(
                [&](Rig& judge) { return score_after(judge, scoring, context, last_chunk); });
            const auto got = score_after(rig, scoring, context, last_chunk);
            Scoring singly = scoring;
            singly.slab_rows = 1;
            const auto again = score_after(rig, singly, context, last_chunk);
            for (const int i : {0, 1}) {
              const std::string rows = i == 0 ? "The prompt's scores" : "Generating rows' scores";
              expect_close(got[i], want[i], scoring.tolerance(), rows + " against the reference");
              expect_same_bits(again[i], got[i], rows + ", a row at a time");
            }
          }};
}

void check_choice(Rig& rig, const Choice& choice, const Layout& layout) {
  PlacedRows rows(rig, layout);
  const ChoiceProblem problem(choice, rows.positions());
  const DeviceGrid scores(rig, problem.scores());
  const DeviceGrid blocks(rig, problem.blocks());
  const DeviceGrid work(rig, DType::kF32, rows.rows(), problem.scores().cols());
  const DeviceGrid out(rig, DType::kI32, rows.rows(), choice.kept);
  rows.run([&] {
    for_each_slab(rows.batch(), 150, [&](int first, int count) {
      const auto own = [&](const DeviceGrid& grid) {
        return grid.tensor().row_range(first, count);
      };
      Eligible eligible{&rows.batch(), first, {{kIndexWidth}, choice.ratio}};
      if (choice.candidates > 0) {
        eligible.blocks = own(blocks);
        eligible.block_size = choice.block_size;
      }
      rig.backend().choose_entries(
          {eligible, own(scores), choice.by_blocks ? choice.block_size : 0, own(work), own(out)});
    });
  });
  work.read("work");
  expect_same_bits(scores.read("scores"), problem.scores(), "The scores changed");
  problem.expect_solved(out.read("out"));
}

// Rows have up to `most` visible entries.
Case choose_entries(const char* name, const Choice& choice, int most) {
  const auto body = [=](Rig& rig) {
    const int end = most * choice.ratio;
    const int edge = choice.kept * choice.ratio * (choice.by_blocks ? choice.block_size : 1);
    const int before_edge = std::max(0, edge - 2) / kPageTokens * kPageTokens;
    std::vector<int> generating;
    generating.reserve(kScorePatterns);
    for (int i = 0; i < kScorePatterns; ++i) generating.push_back(end - 1 - 3 * i);
    SCOPED_TRACE("Row 3@70 is row 3, at position 70.");
    check_choice(rig, choice, {{end - 1}});
    check_choice(rig, choice, {generating, {}, 2});
    if (most > 100'000) return;
    const int last_page = (end - 1) / kPageTokens * kPageTokens;
    check_choice(
        rig, choice,
        {{1, end / 2}, {{0, most > 10'000 ? 9 : 200}, {before_edge, edge + 20}, {last_page, end}}});
  };
  return {"choose_entries", name, body, Case::kKnownAnswer};
}

constexpr Rounding kPlain = Rounding::kNone;
constexpr Rounding kF4 = Rounding::kF4;

const Case kCases[] = {
    turn_queries("heads5", 5, 700),
    turn_queries("heads32", 32, 65),
    turn_queries("heads64", 64, 3),

    score_entries("bf16_heads5", {5, kPlain, 1}),
    score_entries("f4_heads8_ratio2", {8, kF4, 2}),
    score_entries("f4_heads32_slabs",
                  {.heads = 32, .rounding = kF4, .enough = 12, .slab_rows = 37}),
    score_entries("f4_heads64_ratio2", {64, kF4, 2}),
    score_entries("bf16_heads64_ratio2", {64, kPlain, 2}),
    score_entries("bf16_heads8_turned_ratio2", {8, kPlain, 2, false}),
    score_entries("f4_heads5_turned", {5, kF4, 1, false}, entry_edges(700)),
    score_entries("f4_heads8_candidates", {8, kF4, 1, true, 4, 8, 12}),
    score_entries("bf16_heads5_candidates_of_3_ratio2", {5, kPlain, 2, true, 27, 3}),
    score_entries("f4_heads8_ratio2_drafts_5", {8, kF4, 2}, withdrawing(5)),
    score_entries("f4_heads5_crowd", {5, kF4, 1}, crowd()),
    score_far("f4_heads8_context_5056", {8, kF4, 2}, 5056, 17),
    score_far("large_f4_heads32_context_40000", {32, kF4, 1}, 40'000, 33),
    score_far("large_f4_heads32_context_40000_candidates", {32, kF4, 1, true, 2048, 8, 512}, 40'000,
              33),
    score_far("large_f4_heads32_context_600000_ratio2", {32, kF4, 2}, 600'000, 2),

    choose_entries("top1", {.kept = 1}, 300),
    choose_entries("top12_ratio2", {.kept = 12, .ratio = 2}, 700),
    choose_entries("top12_candidates", {.kept = 12, .candidates = 4}, 700),
    choose_entries("top50_candidates_of_3_ratio2",
                   {.kept = 50, .ratio = 2, .candidates = 27, .block_size = 3}, 700),
    choose_entries("top512_of_3000", {.kept = 512}, 3000),
    choose_entries("top4096_of_9000", {.kept = kMostChosen}, 9000),
    choose_entries("top512_of_40000", {.kept = 512}, 40'010),
    choose_entries("top512_candidates_of_40000", {.kept = 512, .candidates = 2048}, 40'010),
    choose_entries("top512_of_300000_ratio2", {.kept = 512, .ratio = 2}, 300'000),
    choose_entries("blocks1", {.kept = 1, .by_blocks = true}, 300),
    choose_entries("blocks4", {.kept = 4, .by_blocks = true}, 700),
    choose_entries("blocks27_of_3_ratio2",
                   {.kept = 27, .ratio = 2, .block_size = 3, .by_blocks = true}, 700),
    choose_entries("blocks2048_of_40000", {.kept = 2048, .by_blocks = true}, 40'010),
    choose_entries("blocks2048_of_300000", {.kept = 2048, .by_blocks = true}, 300'000),
};

}  // namespace
}  // namespace plait::conformance
