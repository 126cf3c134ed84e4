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

Case delta(const char* name, const GatedDeltaShape& shape, const Scenario& scenario = page_edges(),
           const Tolerance& tolerance = kChunkedDelta) {
  return {"gated_delta", name, [=](Rig& rig) {
            // Another layer comes first, and a block holds two matrices and a half.
            StateDecl other_matrices = shape.matrices();
            other_matrices.units = 1;
            const StateDecl pages{.unit_bytes = other_matrices.unit_bytes * 5 / 2 / kPageTokens};
            const int values = shape.value_heads * shape.value_dim;
            check_mixer(rig,
                        {.decls = {shape.conv_window(), other_matrices, shape.conv_window(),
                                   shape.matrices(), other_matrices, pages},
                         .own = {kWindow, kMatrices},
                         .input_cols = shape.channels() + values + 1 + 2 * shape.value_heads,
                         .output_cols = values,
                         .tolerance = tolerance,
                         .load = [&](Rig& on) { return load(on, shape); }},
                        scenario);
          }};
}

// Prompts of zeros leave the state exact, so the recurrence can be held to FP32's accuracy.
Scenario recurrence_only() {
  return {{{1, 70, true}, {62, 30, true}},
          {{.name = "a row at a time"}, {.name = "replaying all", .replay = Schedule::kAll}}};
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
};

}  // namespace
}  // namespace plait::conformance
