#include <array>
#include <cmath>

#include "backends/conformance/harness/mixer.h"
#include "backends/conformance/harness/suite.h"
#include "backends/conformance/harness/tolerances.h"
#include "backends/reference/ops.h"

namespace plait::conformance {
namespace {

struct Setup {
  AttentionShape shape;
  int rope_pairs = 0;
  bool norms = true;
  float magnitude = 1;
  int judge_every = 5;
  bool scales = false;                // Of an FP8 cache.
  std::optional<AttentionMask> mask;  // Then prompts only store, and their outputs are zeros.
  Deal deal;                          // With several parts, each attends in turn.
};

constexpr StateId kFirstPart = 3;

void attend_by_parts(Backend& backend, const Stage& stage, Deal deal, AttentionArgs args) {
  const Tensor out = args.out;
  const int heads = args.shape.heads;
  auto scope = backend.scratch().scope();
  const auto take = [&](int cols, DType dtype) {
    return Stack::of_columns(scope.take(args.k.rows, deal.parts() * cols, dtype), deal.parts(),
                             cols);
  };
  const Stack parts = take(heads * args.shape.head_dim, DType::kBF16);
  const Stack masses = take(heads, DType::kF32);
  for (; deal.part < deal.parts(); ++deal.part) {
    args.cache = stage.layout().paged(kFirstPart + deal.part);
    args.out = parts[deal.part];
    backend.partial_attention({args, deal, masses[deal.part]});
  }
  if (!out.empty())
    backend.merge_stack({parts, masses, args.shape.gated ? args.q : Tensor(), false, out});
}

Mixer::Call load(Rig& rig, const Setup& setup) {
  const int dim = setup.shape.head_dim;
  std::vector<float> frequencies(setup.rope_pairs);
  for (int i = 0; i < setup.rope_pairs; ++i) {
    frequencies[i] = static_cast<float>(std::pow(1e6, -1.0 * i / setup.rope_pairs));
  }
  // Three times the usual scale lets a few positions dominate, so that losing one of many shows.
  AttentionArgs fixed{.shape = setup.shape,
                      .rope = {rig.constant(frequencies), setup.rope_pairs, setup.magnitude},
                      .scale = 3 / std::sqrt(static_cast<float>(dim))};
  if (setup.norms) {
    fixed.q_norm = {rig.constant(random_floats(1, dim, 0.5F, 1.5F)), 0.05F};
    fixed.k_norm = {rig.constant(random_floats(2, dim, 0.5F, 1.5F)), 0.05F};
  }
  if (setup.scales) {
    // Values then saturate at 1.4, or are subnormal below 0.6, or neither.
    constexpr std::array kScales{0.0031F, 0.21F, 37.0F, 1.7F, 0.06F};
    std::vector<float> scales(size_t{2} * setup.shape.kv_heads);
    for (size_t i = 0; i < scales.size(); ++i) scales[i] = kScales[(i + dim / 64) % kScales.size()];
    fixed.cache_scales = rig.constant(scales);
  }
  return [&rig, fixed, mask = setup.mask, deal = setup.deal](const Mixer::Step& step) {
    const int kv_cols = fixed.shape.kv_heads * fixed.shape.head_dim;
    const int q_cols = step.x.cols - 2 * kv_cols;
    AttentionArgs args = fixed;
    args.batch = &step.stage.batch();
    args.q = step.x.col_range(0, q_cols);
    args.k = step.x.col_range(q_cols, kv_cols);
    args.v = step.x.col_range(q_cols + kv_cols, kv_cols);
    args.cache = step.stage.layout().paged(1);
    args.out = step.out;
    args.mask = mask.value_or(AttentionMask{});
    if (mask && !args.batch->prompts.empty()) {
      args.q = args.out = {};
      for (int row = 0; row < step.out.rows && !rig.backend().scratch().measuring(); ++row) {
        rig.device().fill(step.out.row<void>(row), 0, step.out.cols * sizeof(uint16_t));
      }
    }
    if (rig.backend().name() != "reference") {
      deal.parts() > 1 ? attend_by_parts(rig.backend(), step.stage, deal, args)
                       : rig.backend().attention(args);
    } else if (!rig.backend().scratch().measuring()) {
      reference::attention_for_rows(args, step.wanted_rows);
    }
  };
}

Case attention(const char* name, const Setup& setup, const Scenario& scenario = page_edges()) {
  return {"attention", name, [=](Rig& rig) {
            const auto [heads, kv_heads, dim, gated, dtype] = setup.shape;
            const bool exact_keys = !setup.norms && setup.rope_pairs == 0;
            const StateDecl other{.unit_bytes = 12};
            Mixer mixer{
                .decls = {other, setup.shape.cache(), other},
                .own = {1},
                .input_cols = (heads * (gated ? 2 : 1) + 2 * kv_heads) * dim,
                .output_cols = heads * dim,
                .tolerance = dtype == DType::kBF16 || exact_keys ? kAttention : kFp8Attention,
                .judge_every = setup.judge_every,
                .load = [&](Rig& on) { return load(on, setup); }};
            for (int part = 0; setup.deal.parts() > 1 && part < setup.deal.parts(); ++part) {
              mixer.decls.push_back(setup.shape.cache(setup.deal));
              mixer.own.push_back(kFirstPart + part);
            }
            check_mixer(rig, mixer, scenario);
          }};
}

constexpr AttentionShape kQwen35B{16, 2, 256, true};
constexpr AttentionShape kQwen27B{24, 4, 256, true};
constexpr DType kFp8 = DType::kF8E4M3;
constexpr AttentionShape kQwen35BFp8{16, 2, 256, true, kFp8};

// A GPU widens so many FP8 pages at a time that the last step's prompts take two turns.
Scenario long_prompts() {
  return {{{11000, 2}, {11100, 2}, {11050, 2}},
          {{.name = "together", .chunk = 4096}, {.name = "alone", .concurrency = 1}}};
}

// All prompts come in the first step.
Scenario drafting(bool whole_blocks) {
  Scenario scenario{{{1, 9}, {60, 16}, {127, 8}, {700, 12}},
                    {{.name = "in blocks", .replay = Schedule::kAll}}};
  if (!whole_blocks) scenario.schedules.push_back({.name = "a row at a time", .padded = true});
  return scenario;
}

const Case kCases[] = {
    attention("dealt2_dim256_gated", {.shape = {5, 1, 256, true}, .rope_pairs = 32, .deal = {1}}),
    attention(
        "dealt4_runs_of_8_fp8",
        {.shape = {3, 1, 128, false, kFp8}, .rope_pairs = 64, .scales = true, .deal = {2, 3}}),
    attention("dealt2_drafts_window",
              {.shape = {2, 1, 64},
               .rope_pairs = 32,
               .mask = AttentionMask{.first = 1, .window = 70},
               .deal = {1}},
              drafting(false)),
    attention("dealt2_crowd", {.shape = {2, 1, 64}, .rope_pairs = 16, .deal = {1}}, crowd()),
    attention("large_dealt2_context_33000",
              {.shape = {8, 1, 256, true}, .rope_pairs = 32, .judge_every = 1499, .deal = {1}},
              long_context(33000)),
    attention("drafts_3", {.shape = {8, 2, 256, true}, .rope_pairs = 32}, speculating(3)),
    attention("fp8_drafts_7", {.shape = {4, 2, 64, false, kFp8}, .rope_pairs = 32, .scales = true},
              speculating(7)),
    attention("mask_first", {.shape = {8, 1, 256, true}, .rope_pairs = 32, .mask = {{.first = 1}}},
              drafting(false)),
    attention("mask_window", {.shape = {8, 2, 128}, .rope_pairs = 64, .mask = {{.window = 70}}},
              drafting(false)),
    attention("mask_whole_block",
              {.shape = {4, 2, 64}, .rope_pairs = 32, .mask = {{.whole_block = true}}},
              drafting(true)),
    attention(
        "mask_window_whole_block",
        {.shape = {8, 2, 128}, .rope_pairs = 64, .mask = {{.window = 400, .whole_block = true}}},
        drafting(true)),

    attention("dim64_group1", {.shape = {2, 2, 64}, .rope_pairs = 32, .judge_every = 1}),
    attention("dim64_group3_no_norms", {.shape = {9, 3, 64}, .rope_pairs = 32, .norms = false}),
    attention("dim64_group2_gated_partial_rope", {.shape = {4, 2, 64, true}, .rope_pairs = 8}),
    attention("dim128_group8_yarn", {.shape = {8, 1, 128}, .rope_pairs = 64, .magnitude = 1.14F}),
    attention("dim128_group7_no_norms", {.shape = {7, 1, 128}, .rope_pairs = 64, .norms = false}),
    attention("dim256_group6_gated", {.shape = {6, 1, 256, true}, .rope_pairs = 32}),
    attention("crowd", {.shape = {8, 2, 64, true}, .rope_pairs = 16}, crowd()),
    attention("context_2100", {.shape = {3, 1, 128}, .rope_pairs = 64, .judge_every = 37},
              long_context(2100)),
    attention("large_35b", {.shape = kQwen35B, .rope_pairs = 32, .judge_every = 13}),
    attention("large_27b", {.shape = kQwen27B, .rope_pairs = 32, .judge_every = 13}),
    attention("large_35b_crowd", {.shape = kQwen35B, .rope_pairs = 32, .judge_every = 13}, crowd()),
    attention("large_35b_context_33000", {.shape = kQwen35B, .rope_pairs = 32, .judge_every = 1499},
              long_context(33000)),
    attention("large_group3_context_17000",
              {.shape = {3, 1, 64}, .rope_pairs = 32, .judge_every = 61}, long_context(17000)),

    attention("fp8_dim64_group3_no_scales",
              {.shape = {9, 3, 64, false, kFp8}, .rope_pairs = 32, .norms = false}),
    attention("fp8_dim64_group2_partial_rope",
              {.shape = {6, 3, 64, true, kFp8}, .rope_pairs = 12, .scales = true}),
    attention("fp8_dim128_group9_exact_keys",
              {.shape = {18, 2, 128, false, kFp8}, .norms = false, .scales = true}),
    attention("fp8_dim256_group3_exact_keys",
              {.shape = {6, 2, 256, true, kFp8}, .norms = false, .scales = true}),
    attention("fp8_crowd", {.shape = {8, 2, 64, true, kFp8}, .rope_pairs = 16, .scales = true},
              crowd()),
    attention(
        "fp8_context_2100",
        {.shape = {3, 1, 128, false, kFp8}, .rope_pairs = 64, .judge_every = 37, .scales = true},
        long_context(2100)),
    attention("large_fp8_35b_crowd",
              {.shape = kQwen35BFp8, .rope_pairs = 32, .judge_every = 13, .scales = true}, crowd()),
    attention("large_fp8_35b_context_33000",
              {.shape = kQwen35BFp8, .rope_pairs = 32, .judge_every = 1499, .scales = true},
              long_context(33000)),
    attention("large_fp8_long_prompts",
              {.shape = {16, 16, 128, false, kFp8},
               .rope_pairs = 64,
               .judge_every = 1499,
               .scales = true},
              long_prompts()),
};

}  // namespace
}  // namespace plait::conformance
