// Dummy weights must act exactly like the same values loaded from a checkpoint.
#include "backends/conformance/harness/compare.h"
#include "backends/conformance/harness/suite.h"
#include "backends/conformance/harness/weights.h"

namespace plait::conformance {
namespace {

using Maker = Weights (*)(uint64_t, const MatrixShape&);

constexpr int kWidth = 200;
constexpr int kInner = 136;

// Each row of the identity picks out one column of the weights.
Grid columns(Rig& rig, WeightFormat format, Maker make) {
  const Matrix* weight =
      rig.load(make(1, {.format = format, .rows = 257, .cols = kWidth}).source());
  Grid identity = random_grid(0, DType::kBF16, kWidth, kWidth, 0);
  for (int i = 0; i < kWidth; ++i) identity.set(i, i, 1);
  const DeviceGrid x(rig, identity);
  const DeviceGrid out(rig, DType::kF32, kWidth, 257);
  rig.run([&] { rig.backend().linear({x.tensor(), {.weight = weight, .out = out.tensor()}}); });
  return out.read("out");
}

// Row i goes to expert i.
Grid through_experts(Rig& rig, WeightFormat format, Maker make) {
  constexpr int kExperts = 3;
  const ExpertBank bank{rig.load(make(2, {format, kExperts, 2 * kInner, kWidth, true}).source()),
                        rig.load(make(3, {format, kExperts, kWidth, kInner}).source())};
  Grid choices(DType::kI32, kExperts, 1);
  for (int i = 0; i < kExperts; ++i) choices.set(i, 0, i);
  const DeviceGrid x(rig, random_grid(4, DType::kBF16, kExperts, kWidth));
  const DeviceGrid ids(rig, choices);
  const DeviceGrid weights(rig, random_grid(5, DType::kF32, kExperts, 1));
  const DeviceGrid sum(rig, random_grid(0, DType::kBF16, kExperts, kWidth, 0));
  rig.run([&] {
    rig.backend().experts({x.tensor(), ids.tensor(), weights.tensor(), bank, {}, sum.tensor()});
  });
  return sum.read("residual");
}

Case dummy(const char* name, WeightFormat format, Grid (*observe)(Rig&, WeightFormat, Maker)) {
  const auto body = [=](Rig& rig) {
    expect_close(observe(rig, format, Weights::dummy),
                 observe(rig, format, Weights::dummy_as_parts), {},
                 "Dummy weights against the formula's");
  };
  return {"dummy_weights", name, body, Case::kKnownAnswer};
}

const Case kCases[] = {
    dummy("bf16", WeightFormat::kBF16, columns),
    dummy("fp8", WeightFormat::kFP8Block, columns),
    dummy("bf16_experts", WeightFormat::kBF16, through_experts),
    dummy("fp8_experts", WeightFormat::kFP8Block, through_experts),
};

}  // namespace
}  // namespace plait::conformance
