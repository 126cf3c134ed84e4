// The ops of ops/streams.h.
#include <cmath>

#include "backends/conformance/harness/entries.h"
#include "backends/conformance/harness/rowwise.h"
#include "backends/conformance/harness/suite.h"
#include "backends/conformance/harness/tolerances.h"

namespace plait::conformance {
namespace {

using Tensors = std::span<const Tensor>;

constexpr int kRows = 13;

struct Setup {
  int width = 0;
  bool first = false;    // There is no mix yet.
  bool adds = true;      // There is a y.
  bool in_place = true;  // next_mix is `mix`.
  int iterations = 20;
  float delta = 1e-6F;
  int max_rows = 700;
};

Grid random_mixes() {
  Grid mixes(DType::kF32, kRows, kMixWidth);
  const std::vector<float> values = random_floats(3, kRows * kMixWidth, 0, 0.8F);
  for (int i = 0; i < kRows * kMixWidth; ++i) mixes.set(i / kMixWidth, i % kMixWidth, values[i]);
  return mixes;
}

// The mixer's weights may lose up to 2⁻¹⁶ each. Its results move by less than z' does, which is up
// to twice as far as z.
Tolerance mixer_tolerance(int width) {
  const Tolerance sum = product_tolerance({.cols = kStreams * width}, false);
  return (sum + Tolerance{.mean = 0x1p-17, .peak = 0x1p-14}) * 2 + kScalarMath;
}

enum EnterOperand : uint8_t { kX, kMix, kY, kMean, kRoundedMean, kOut, kRounded, kNextMix };

RowwiseOp::Calls load_enter(Rig& rig, const Setup& setup) {
  const int width = kStreams * setup.width;
  const float limit = std::sqrt(3.0F / static_cast<float>(width));
  const Norm norm = random_norm(rig, 4, setup.width);
  const StreamMixer mixer{rig.constant(random_floats(5, size_t{kMixWidth} * width, -limit, limit)),
                          rig.constant(random_floats(6, kMixWidth, -1, 1)),
                          rig.constant(std::vector{0.7F, 1.2F, 2.0F}), setup.iterations,
                          setup.delta};
  // A model that narrows a step takes them apart, so its bits must not depend on that.
  const auto enter = [&rig, setup, norm, mixer](Tensors t, bool apart) {
    Backend& backend = rig.backend();
    auto scope = backend.scratch().scope();
    const Tensor unused = scope.take(t[kX].rows, setup.width);
    const Tensor mix = setup.first ? Tensor() : t[kMix];
    const Tensor y = setup.adds ? t[kY] : Tensor();
    if (apart && setup.adds) backend.mix_streams({.streams = t[kX], .mix = mix, .y = y});
    if (apart) backend.mix_streams({.streams = t[kX], .mix = mix, .norm = norm, .out = t[kOut]});
    backend.mix_streams({t[kX], mix, apart ? Tensor() : y, t[kRoundedMean], true, norm,
                         apart ? unused : t[kOut], t[kRounded], mixer,
                         setup.in_place ? t[kMix] : t[kNextMix]});
    backend.mix_streams({.streams = t[kX], .mean = t[kMean], .norm = norm, .out = unused});
  };
  return {[=](Tensors t) { enter(t, false); }, [=](Tensors t) { enter(t, true); }};
}

// All four steps.
Case enter(const char* name, const Setup& setup) {
  return {
      "mix_streams", name, [=](Rig& rig) {
        const bool mixes = setup.adds && !setup.first;
        const Tolerance carried =
            mixes ? carried_through(Rounding::kNone, kScalarMath) : Tolerance{};
        const Tolerance out = carried_through(Rounding::kNone, carried + kScalarMath);
        const Tolerance next = carried + mixer_tolerance(setup.width);
        const Grid empty(DType::kBF16, kRows, setup.width);
        const Grid streams = random_activations(1, kRows, kStreams * setup.width);
        std::vector<Operand> operands{{"streams", streams, mixes ? kScalarMath : Tolerance{}},
                                      {"mix", random_mixes(), setup.in_place ? next : Tolerance{}},
                                      {"y", random_activations(2, kRows, setup.width)},
                                      {"mean", empty, carried + kScalarMath},
                                      {"rounded mean", empty, out, Rows::kAligned, false},
                                      {"out", empty, out},
                                      {"rounded", empty, out, Rows::kAligned, false}};
        if (setup.first && setup.adds)
          operands[kX].values = Grid(DType::kBF16, kRows, streams.cols());
        if (!setup.in_place)
          operands.push_back({"next_mix", Grid(DType::kF32, kRows, kMixWidth), next});
        const auto results =
            check_rowwise(rig, {operands, [&](Rig& on) { return load_enter(on, setup); },
                                setup.max_rows, microscaled_row_counts()});
        expect_rounded(results[kRounded], results[kOut], Rounding::kF8, "rounded");
        expect_rounded(results[kRoundedMean], results[kMean], Rounding::kF8, "The rounded mean");
      }};
}

// After the last sublayer: out is y, and has no norm.
Case leave(const char* name, int width) {
  return {"mix_streams", name, [=](Rig& rig) {
            const auto load = [](Rig& on) -> RowwiseOp::Calls {
              return {[&on](Tensors t) {
                on.backend().mix_streams({.streams = t[0], .mix = t[1], .y = t[2], .out = t[2]});
              }};
            };
            check_rowwise(
                rig, {{{"streams", random_activations(1, kRows, kStreams * width), kScalarMath},
                       {"mix", random_mixes()},
                       {"out", random_activations(2, kRows, width),
                        carried_through(Rounding::kNone, kScalarMath)}},
                      load,
                      width > 1024 ? 65 : 700,
                      microscaled_row_counts()});
          }};
}

// Near z = 0, the root turns an error δ into √δ, and the sigmoid's slope is a quarter.
Case gate(const char* name, int width, float epsilon) {
  return {
      "gate_streams", name, [=](Rig& rig) {
        const Tolerance tolerance =
            kScalarMath * 2 + Tolerance{.peak = std::sqrt(kScalarMath.peak) / 4};
        const auto load = [&](Rig& on) -> RowwiseOp::Calls {
          const float* weights = on.constant(random_floats(3, size_t{kStreams} * width, -3, 3));
          return {[&on, weights, epsilon](Tensors t) {
            on.backend().gate_streams({t[0], t[1], weights, epsilon});
          }};
        };
        check_rowwise(
            rig,
            {{{"streams", random_grid(1, DType::kBF16, kRows, kStreams * width, 0.6F), tolerance},
              {"kv", random_grid(2, DType::kBF16, kRows, (kStreams + 1) * width, 1.4F)}},
             load,
             width > 1024 ? 65 : 700,
             microscaled_row_counts()});
      }};
}

const Case kCases[] = {
    enter("width32", {.width = 32}),
    enter("width128_first", {.width = 128, .first = true}),
    enter("width96_first_without_y", {.width = 96, .first = true, .adds = false}),
    enter("width160_without_y", {.width = 160, .adds = false, .in_place = false}),
    enter("width64_one_iteration", {.width = 64, .adds = false, .iterations = 1, .delta = 0.01F}),
    enter("width352_three_iterations",
          {.width = 352, .in_place = false, .iterations = 3, .delta = 0.01F}),
    enter("width1056", {.width = 1056, .max_rows = 200}),
    enter("large_width5120", {.width = 5120}),
    enter("large_width5120_first", {.width = 5120, .first = true, .max_rows = 65}),
    leave("leave_width96", 96),
    leave("leave_width5120", 5120),
    gate("width32", 32, 1e-20F),
    gate("width352", 352, 0.05F),
    gate("width5120", 5120, 1e-20F),
};

}  // namespace
}  // namespace plait::conformance
