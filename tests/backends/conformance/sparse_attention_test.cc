#include <algorithm>
#include <cmath>

#include "backends/conformance/harness/entries.h"
#include "backends/conformance/harness/suite.h"
#include "backends/conformance/harness/tolerances.h"

namespace plait::conformance {
namespace {

struct Setup {
  int heads = 0;
  int window = 0;
  bool packed = false;
  int selected = 0;
  int ratio = 1;
  int drafts = 0;
  // Then generating rows are a drafter's block, and prompts only store and get zeros.
  bool whole_block = false;
  int judge_every = 3;
  Deal deal;  // With several parts, each attends in turn, and the first has the sinks.

  WindowRing ring() const {
    return {window, drafts, {kLatentWidth, packed ? Rounding::kF8 : Rounding::kNone}};
  }
  PagedEntries records() const {
    return {{kLatentWidth, packed ? Rounding::kN4 : Rounding::kNone}, ratio};
  }
};

constexpr StateId kRing = 1;
constexpr StateId kRecords = 4;
constexpr StateId kFirstPart = 6;  // Its ring, and then its records.

void attend_by_parts(Backend& backend, const Mixer::Step& step, Deal deal, SparseAttentionArgs args,
                     const float* no_sinks) {
  auto scope = backend.scratch().scope();
  const auto take = [&](int cols, DType dtype) {
    return Stack::of_columns(scope.take(args.q.rows, deal.parts() * cols, dtype), deal.parts(),
                             cols);
  };
  const Stack parts = take(args.q.cols, DType::kBF16);
  const Stack masses = take(args.q.cols / kLatentWidth, DType::kF32);
  args.rounds = false;
  for (; deal.part < deal.parts(); ++deal.part, args.sinks = no_sinks) {
    args.ring.place = step.stage.layout().fixed(kFirstPart + 2 * deal.part);
    args.records.place = step.stage.layout().paged(kFirstPart + 2 * deal.part + 1);
    args.records.deal = deal;
    args.out = parts[deal.part];
    args.log_masses = masses[deal.part];
    backend.store_entries({args.batch, step.sides[0], {}, args.frequencies, args.records});
    backend.sparse_attention(args);
  }
  backend.merge_stack({parts, masses, {}, step.rounds, step.out});
}

// The first pass over the block has other entries, which would show if they got into the ring.
void draft_and_store(Rig& rig, SparseAttentionArgs args) {
  Batch block = *args.batch;
  const int rows = block.shape.rows = block.shape.samples = block.shape.generating_rows;
  block.shape.seqs = block.shape.generating_seqs;
  block.prompts = {};
  block.snapshots = {};
  block.histories = {};
  for (const Tensor& kv : {args.q.col_range(0, kLatentWidth), args.kv}) {
    if (rows == 0) break;
    SparseAttentionArgs drafting = args;
    drafting.batch = &block;
    drafting.whole_block = true;
    drafting.kv = kv.row_range(0, rows);
    drafting.q = args.q.row_range(0, rows);
    drafting.out = args.out.row_range(0, rows);
    rig.backend().sparse_attention(drafting);
  }
  for (int row = rows; row < args.out.rows && !rig.backend().scratch().measuring(); ++row) {
    rig.device().fill(args.out.row<void>(row), 0, args.out.cols * sizeof(uint16_t));
  }
  rig.backend().sparse_attention({args.batch, args.kv, args.kv_norm, args.frequencies, args.ring});
}

// Entries of twice the usual size let a few dominate, so that losing one of many shows.
Mixer::Call load(Rig& rig, const Setup& setup) {
  const SparseAttentionArgs fixed{.kv_norm = random_norm(rig, 1, kLatentWidth, 2),
                                  .frequencies = frequencies(rig),
                                  .ring = setup.ring(),
                                  .sinks = rig.constant(random_floats(2, setup.heads, -1, 6))};
  const float* no_sinks = rig.constant(std::vector(setup.heads, -INFINITY));
  return [&rig, fixed, setup, no_sinks](const Mixer::Step& step) {
    SparseAttentionArgs args = fixed;
    args.batch = &step.batch;
    args.kv = step.x.col_range(step.out.cols, kLatentWidth);
    args.ring.place = step.stage.layout().fixed(kRing);
    args.q = step.x.col_range(0, step.out.cols);
    args.out = step.out;
    args.rounds = step.rounds;
    if (setup.whole_block) return draft_and_store(rig, args);
    if (setup.selected > 0) {
      args.records = setup.records();
      args.records.place = step.stage.layout().paged(kRecords);
      args.selection = step.sides[1];
      if (setup.deal.parts() > 1 && rig.backend().name() != "reference")
        return attend_by_parts(rig.backend(), step, setup.deal, args, no_sinks);
      rig.backend().store_entries({args.batch, step.sides[0], {}, args.frequencies, args.records});
    }
    rig.backend().sparse_attention(args);
  };
}

// Records from position `end` on are never chosen.
SideInput selections(const Setup& setup, int end) {
  return [=](std::span<const Place> places) {
    Grid chosen(DType::kI32, static_cast<int>(places.size()), setup.selected);
    for (int row = 0; row < chosen.rows(); ++row) {
      const Place& place = places[row];
      choose_randomly(chosen, row, place.key(), std::min(place.position + 1, end) / setup.ratio,
                      place.position % 3 == 0);
    }
    return chosen;
  };
}

Case attention(const char* name, const Setup& setup, const Scenario& scenario = entry_edges(300)) {
  return {"sparse_attention", name, [=](Rig& rig) {
            const StateDecl ring = setup.ring().state();
            const StateDecl other{.unit_bytes = 12};
            Mixer mixer{.decls = {ring, ring, ring, other, setup.records().state(), other},
                        .own = {kRing},
                        .input_cols = (setup.heads + 1) * kLatentWidth,
                        .output_cols = setup.heads * kLatentWidth,
                        .tolerance = setup.packed ? kFp8Attention : kAttention,
                        .judge_every = setup.judge_every,
                        .load = [&](Rig& on) { return load(on, setup); },
                        .rounding = Rounding::kF8,
                        .looks_ahead = setup.whole_block,
                        .window = setup.window};
            if (setup.selected > 0) {
              mixer.own.push_back(kRecords);
              mixer.sides = {
                  drawn_from(random_grid(3, DType::kBF16, 509, kLatentWidth, 2)),
                  selections(setup, scenario.gaps.empty() ? 1 << 30 : scenario.gaps[0].first)};
            }
            PagedEntries dealt = setup.records();
            dealt.deal = setup.deal;
            for (int i = 0; setup.deal.parts() > 1 && i < 2 * setup.deal.parts(); ++i) {
              mixer.decls.push_back(i % 2 == 0 ? ring : dealt.state());
              mixer.own.push_back(kFirstPart + i);
            }
            check_mixer(rig, mixer, scenario);
          }};
}

// One answer is longer than a ring of 128.
Scenario long_answer(int prompt) {
  return {{{prompt, 5}, {3, 150}},
          {{.name = "together, replaying 7", .replay = 7},
           {.name = "alone, in chunks of 64, replaying all, with a snapshot",
            .chunk = 64,
            .replay = Schedule::kAll,
            .concurrency = 1,
            .snapshots = {192}}}};
}

// For windows of up to 100. In chunks of 320, the second has a run that goes on from the first,
// with a snapshot that needs the ring's old entries, and then two more runs.
Scenario narrowed(int first_gap_start) {
  return {{{first_gap_start > 0 ? 40 : 180, 12}, {640, 20}, {384, 3}},
          {{.name = "in chunks of 320, with snapshots",
            .chunk = 320,
            .staggered = true,
            .snapshots = {192, 384}},
           {.name = "with whole prompts", .padded = true},
           {.name = "in chunks of 64", .chunk = 64},
           {.name = "without gaps", .fills_gaps = true}},
          {{first_gap_start, 75}, {203, 270}, {390, 391}, {430, 529}}};
}

// Angles are up to a million radians.
Scenario far_away() {
  return {{{1'048'500, 5}},
          {{.name = "whole"}, {.name = "in chunks of 64", .chunk = 64, .replay = 5}},
          {{0, 1'048'411}}};
}

Scenario in_blocks(const Schedule& cut) {
  Scenario scenario{{{1, 30}, {60, 16}, {127, 8}, {200, 12}}, {cut, cut, cut}};
  scenario.schedules[0].name = "together";
  scenario.schedules[1].name = "alone and padded";
  scenario.schedules[1].concurrency = 1;
  scenario.schedules[1].padded = true;
  scenario.schedules[2].name = "staggered, in chunks of 64, with a snapshot";
  scenario.schedules[2].staggered = true;
  scenario.schedules[2].chunk = 64;
  scenario.schedules[2].snapshots = {64};
  return scenario;
}

const Case kCases[] = {
    attention("dealt2_packed_ratio2",
              {.heads = 4, .window = 16, .packed = true, .selected = 40, .ratio = 2, .deal = {1}}),
    attention("dealt2_packed_heads18",
              {.heads = 18, .window = 5, .packed = true, .selected = 9, .deal = {1}},
              {{{70, 3}, {2, 9}}, entry_edges(0).schedules}),
    attention("dealt4_bf16_runs_of_2", {.heads = 2, .window = 3, .selected = 5, .deal = {2, 1}}),
    attention("bf16_heads4_window16", {4, 16}),
    attention("bf16_heads3_window1", {3, 1}),
    attention("packed_heads4_window16", {4, 16, true}),
    attention("bf16_heads3_window128", {3, 128}, long_answer(300)),
    attention("bf16_heads4_window16_top12_ratio2", {4, 16, false, 12, 2}),
    attention("packed_heads4_window16_top12", {4, 16, true, 12, 1}, entry_edges(700)),
    attention("packed_heads3_window100_top70_ratio2", {3, 100, true, 70, 2}),
    attention("bf16_heads17_window21_top9", {17, 21, false, 9, 1}),
    attention("packed_heads64_window5_top3_ratio2", {64, 5, true, 3, 2},
              {{{70, 3}, {2, 9}}, entry_edges(0).schedules}),
    attention("bf16_heads3_window128_top512", {3, 128, false, 512, 1}, long_answer(600)),
    attention("packed_crowd", {3, 16, true, 12, 2}, crowd()),

    attention("bf16_drafts_5", {3, 16, false, 12, 2, 5}, withdrawing(5)),
    attention("packed_drafts_3_full_ring", {4, 29, true, 12, 1, 3}, withdrawing(3)),
    attention("bf16_drafts_7_window3", {3, 3, false, 0, 1, 7}, withdrawing(7)),
    attention("bf16_whole_block", {4, 16, false, 0, 1, 0, true}, in_blocks({.replay = 5})),
    attention("packed_whole_block_drafts_5", {3, 43, true, 0, 1, 5, true},
              in_blocks({.drafts = 5, .withdraws = true})),

    attention("bf16_narrowed_window16", {3, 16}, narrowed(0)),
    attention("packed_narrowed_window100_top12", {4, 100, true, 12, 1}, narrowed(60)),
    attention("bf16_narrowed_far_away", {3, 16}, far_away()),

    attention("large_packed_flash", {64, 128, true, 512, 1, 0, false, 13}, long_answer(700)),
    attention("large_packed_heads66_window200_top600", {66, 200, true, 600, 1, 0, false, 29},
              {{{650, 3}}, {{.name = "whole"}, {.name = "in chunks of 192", .chunk = 192}}}),
    attention("large_bf16_flash_ratio2", {64, 128, false, 512, 2, 0, false, 13}, entry_edges(300)),
    attention("large_packed_flash_drafts_5", {64, 128, true, 512, 2, 5, false, 13}, withdrawing(5)),
    attention("large_packed_flash_whole_block", {64, 128, true, 0, 1, 5, true, 13},
              in_blocks({.drafts = 5})),
};

}  // namespace
}  // namespace plait::conformance
