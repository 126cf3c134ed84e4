// Dummy weights must act exactly like the same values loaded from a checkpoint.
#include "backends/conformance/harness/compare.h"
#include "backends/conformance/harness/suite.h"
#include "backends/conformance/harness/weights.h"

namespace plait::conformance {
namespace {

using Maker = Weights (*)(uint64_t, const MatrixShape&);

// Each row of the identity picks out one column of the weights.
Grid columns(Rig& rig, const Format& format, Maker make) {
  const int width = format.cols(200);
  const Matrix* weight = rig.load(make(1, format.shape(1, 257, width)).source());
  Grid identity = random_grid(0, DType::kBF16, width, width, 0);
  for (int i = 0; i < width; ++i) identity.set(i, i, 1);
  const DeviceGrid x(rig, identity);
  const DeviceGrid out(rig, DType::kF32, width, 257);
  rig.run([&] { rig.backend().linear({x.tensor(), {.weight = weight, .out = out.tensor()}}); });
  return out.read("out");
}

// Row i goes to expert i.
Grid through_experts(Rig& rig, const Format& format, Maker make) {
  constexpr int kExperts = 3;
  const int width = format.cols(200);
  const int inner = format.cols(136);
  const ExpertBank bank{rig.load(make(2, format.shape(kExperts, 2 * inner, width, true)).source()),
                        rig.load(make(3, format.shape(kExperts, width, inner)).source())};
  Grid choices(DType::kI32, kExperts, 1);
  for (int i = 0; i < kExperts; ++i) choices.set(i, 0, i);
  const DeviceGrid x(rig, random_grid(4, DType::kBF16, kExperts, width));
  const DeviceGrid ids(rig, choices);
  const DeviceGrid weights(rig, random_grid(5, DType::kF32, kExperts, 1));
  const DeviceGrid sum(rig, random_grid(0, DType::kBF16, kExperts, width, 0));
  rig.run([&] {
    rig.backend().experts({x.tensor(), ids.tensor(), weights.tensor(), bank, {}, sum.tensor()});
  });
  return sum.read("residual");
}

Case dummy(const std::string& name, const Format& format,
           Grid (*observe)(Rig&, const Format&, Maker)) {
  const auto body = [=](Rig& rig) {
    expect_close(observe(rig, format, Weights::dummy),
                 observe(rig, format, Weights::dummy_as_parts), {},
                 "Dummy weights against the formula's");
  };
  return {"dummy_weights", name, body, Case::kKnownAnswer};
}

std::vector<Case> all_cases() {
  std::vector<Case> cases;
  for (const Format& format : {kBF16, kFP8, kFP8A16, kFP8Row, kInt8, kInt8StaticZero, kInt4G32,
                               kInt4G128Zeros, kInt4Row, kNVFP4, kMXFP4, kE5M2}) {
    cases.push_back(dummy(format.name, format, columns));
    cases.push_back(dummy(format.named("experts"), format, through_experts));
  }
  return cases;
}

const std::vector<Case> kCases = all_cases();

}  // namespace
}  // namespace plait::conformance
