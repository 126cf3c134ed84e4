#include <algorithm>

#include "backends/conformance/harness/mixer.h"
#include "backends/conformance/harness/suite.h"
#include "backends/conformance/harness/tolerances.h"

namespace plait::conformance {
namespace {

constexpr StateId kWindow = 2;
constexpr StateId kMatrices = 3;

Mixer::Call load(Rig& rig, const GatedDeltaShape& shape) {
  // From heads that remember a thousand tokens to one that forgets at once, so fast that the decay
  // over a chunk underflows and its inverse would overflow.
  std::vector<float> a_log = random_floats(1, shape.value_heads, -6, 0);
  std::vector<float> dt_bias = random_floats(2, shape.value_heads, -2, 1);
  a_log.front() = -6;
  a_log.back() = 2.5F;
  dt_bias.back() = 1;
  // The output's norm would hide a wrong scale if its epsilon were negligible.
  const GatedDeltaArgs fixed{
      .shape = shape,
      .conv_weight = rig.constant(random_floats(3, shape.channels() * kConvTaps, -1, 1)),
      .a_log = rig.constant(a_log),
      .dt_bias = rig.constant(dt_bias),
      .norm = {rig.constant(random_floats(4, shape.value_dim, 0.5F, 1.5F)), 2e-4F}};
  return [&rig, fixed](const Mixer::Step& step) {
    const int channels = fixed.shape.channels();
    const int heads = fixed.shape.value_heads;
    GatedDeltaArgs args = fixed;
    args.batch = &step.stage.batch();
    args.qkv = step.x.col_range(0, channels);
    args.z = step.x.col_range(channels, step.out.cols);
    args.b = step.x.col_range(step.x.cols - 2 * heads, heads);
    args.a = step.x.col_range(step.x.cols - heads, heads);
    args.conv_window = step.stage.layout().fixed(kWindow);
    args.matrices = step.stage.layout().fixed(kMatrices);
    args.out = step.out;
    rig.backend().gated_delta(args);
  };
}

// The most that a back end can round a sequence's state: after each generated row, and twice a
// page.
int roundings(const Scenario& scenario) {
  int most = 0;
  for (const Sequence& sequence : scenario.sequences) {
    most = std::max(most, sequence.generated + ceil_div(2 * sequence.prompt, kPageTokens));
  }
  return most;
}

Case delta(const char* name, const GatedDeltaShape& shape, const Scenario& scenario = page_edges(),
           const Tolerance& tolerance = kChunkedDelta, Case::Judge judge = Case::kReference) {
  return {"gated_delta", name,
          [=](Rig& rig) {
            // Another layer comes first, and a block holds two matrices and a half.
            StateDecl other_matrices = shape.matrices();
            other_matrices.units = 1;
            const StateDecl pages{.unit_bytes = other_matrices.unit_bytes * 5 / 2 / kPageTokens};
            const int values = shape.value_heads * shape.value_dim;
            check_mixer(
                rig,
                {.decls = {shape.conv_window(), other_matrices, shape.conv_window(),
                           shape.matrices(), other_matrices, pages},
                 .own = {kWindow, kMatrices},
                 .input_cols = shape.channels() + values + 1 + 2 * shape.value_heads,
                 .output_cols = values,
                 .tolerance = tolerance + state_rounding(shape.state_dtype, roundings(scenario)),
                 .load = [&](Rig& on) { return load(on, shape); }},
                scenario);
          },
          judge};
}

// Prompts of zeros leave the state exact, so the recurrence can be held to FP32's accuracy.
Scenario recurrence_only() {
  return {{{1, 70, true}, {62, 30, true}},
          {{.name = "a row at a time"}, {.name = "replaying all", .replay = Schedule::kAll}}};
}

// Snapshots within a chunk, at a chunk's end, at a prompt's end, and a row before that.
Scenario snapshots() {
  return {{{330, 10}, {128, 10}, {193, 3}, {5, 4}},
          {{.name = "without snapshots"},
           {.name = "whole prompts", .snapshots = {64, 128, 320}},
           {.name = "staggered, in chunks of 192",
            .chunk = 192,
            .staggered = true,
            .snapshots = {128, 192, 256}}}};
}

constexpr GatedDeltaShape kQwen35B{16, 32, 128, 128};
constexpr GatedDeltaShape kQwen27B{16, 48, 128, 128};

const Case kCases[] = {
    delta("key128_value128", {2, 4, 128, 128}),
    delta("key64_value64_group1", {3, 3, 64, 64}),
    delta("key64_value128_group3", {2, 6, 64, 128}),
    delta("key128_value64_group3", {1, 3, 128, 64}),
    delta("recurrence_key128_value128", {2, 4, 128, 128}, recurrence_only(), kRecurrentDelta),
    delta("recurrence_key64_value128", {1, 3, 64, 128}, recurrence_only(), kRecurrentDelta),
    delta("crowd", {2, 4, 64, 64}, crowd()),
    delta("context_2100", {1, 3, 64, 64}, long_context(2100)),
    delta("large_35b", kQwen35B),
    delta("large_27b", kQwen27B),
    delta("large_crowd", {4, 8, 128, 128}, crowd()),
    delta("large_context_3900", {2, 6, 128, 128}, long_context(3900)),

    delta("bf16_key128_value128", {2, 4, 128, 128, DType::kBF16}),
    delta("bf16_key64_value64_group1", {3, 3, 64, 64, DType::kBF16}),
    delta("f16_key64_value128_group3", {2, 6, 64, 128, DType::kF16}),
    delta("f16_key128_value64_group3", {1, 3, 128, 64, DType::kF16}),
    delta("bf16_recurrence", {1, 3, 64, 128, DType::kBF16}, recurrence_only(), kRecurrentDelta),
    delta("f16_recurrence", {2, 4, 128, 128, DType::kF16}, recurrence_only(), kRecurrentDelta),
    delta("bf16_context_2100", {1, 3, 64, 64, DType::kBF16}, long_context(2100)),
    delta("large_f16_crowd", {4, 8, 128, 128, DType::kF16}, crowd()),

    delta("drafts_3", {2, 4, 128, 128, DType::kF32, 3}, speculating(3)),
    delta("drafts_4_key64", {2, 6, 64, 64, DType::kF32, 4}, speculating(4)),
    delta("drafts_15", {1, 3, 64, 128, DType::kF32, 15}, speculating(15)),
    // The reference runs this one too, since it has a log of its own.
    delta("bf16_drafts_7", {1, 2, 64, 64, DType::kBF16, 7}, speculating(7), kChunkedDelta,
          Case::kKnownAnswer),
    delta("f16_drafts_12", {1, 3, 128, 64, DType::kF16, 12}, speculating(12)),
    delta("replays_with_room_for_drafts", {2, 4, 64, 64, DType::kF32, 3}),

    delta("snapshots_with_room_for_drafts", {2, 4, 64, 64, DType::kF32, 7}, snapshots()),
    delta("snapshots", {2, 4, 128, 128}, snapshots()),
    delta("bf16_snapshots", {2, 6, 64, 128, DType::kBF16}, snapshots()),
    delta("f16_snapshots", {3, 3, 128, 64, DType::kF16}, snapshots()),
};

}  // namespace
}  // namespace plait::conformance
