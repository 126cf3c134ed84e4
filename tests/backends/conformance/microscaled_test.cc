// The ops of ops/microscaled.h.
#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "backends/conformance/harness/entries.h"
#include "backends/conformance/harness/rowwise.h"
#include "backends/conformance/harness/suite.h"
#include "backends/conformance/harness/tolerances.h"
#include "backends/conformance/harness/weights.h"

namespace plait::conformance {
namespace {

using Tensors = std::span<const Tensor>;
using Maker = Weights (*)(uint64_t, const MatrixShape&);

Weights varied(uint64_t seed, const MatrixShape& shape) { return Weights::random(seed, shape); }

// `load` gives a call on x, out and the rounded out.
void check_with_rounding(Rig& rig, const Grid& x, int out_cols, const Tolerance& tolerance,
                         const std::function<RowwiseOp::Calls(Rig&)>& load, int max_rows = 700) {
  const Grid out(DType::kBF16, x.rows(), out_cols);
  const auto results = check_rowwise(
      rig,
      {{{"x", x}, {"out", out, tolerance}, {"rounded out", out, tolerance, Rows::kAligned, false}},
       load,
       max_rows,
       microscaled_row_counts()});
  expect_rounded(results[2], results[1], Rounding::kF8, "The rounded out");
}

Case mx_norm(const char* name, int width, float epsilon) {
  return {"mx_norm", name, [=](Rig& rig) {
            const auto load = [&](Rig& on) -> RowwiseOp::Calls {
              const Norm norm{random_norm(on, 2, width).weight, epsilon};
              return {[&on, norm](Tensors t) {
                on.backend().mx_norm({t[0], norm, t[1]});
                on.backend().mx_norm({t[0], norm, t[2], true});
              }};
            };
            check_with_rounding(rig, awkward_values(1, 29, width), width, kScalarMath, load);
          }};
}

struct Product {
  int count = 1;
  int k = 0;
  int n = 0;
  Maker make = varied;
  int judged_rows = 23;
  int max_rows = 700;
};

Case mx_linear(const std::string& name, const Format& format, const Product& product) {
  return {"mx_linear", name, [=](Rig& rig) {
            const MatrixShape shape = format.shape(product.count, product.n, product.k);
            const Weights weights = product.make(3, shape);
            const auto load = [&](Rig& on) -> RowwiseOp::Calls {
              return {[&on, weight = on.load(weights.source())](Tensors t) {
                on.backend().mx_linear({t[0], weight, t[1]});
                on.backend().mx_linear({t[0], weight, t[2], true});
              }};
            };
            check_with_rounding(
                rig, random_activations(1, product.judged_rows, product.count * product.k),
                product.count * product.n, product_tolerance(shape, false), load, product.max_rows);
          }};
}

// Row k of the identity picks out column k of the weights, which BF16 holds exactly.
Case expansion(const std::string& name, const Format& format, Maker make) {
  return {"mx_linear", name, [=](Rig& rig) {
            constexpr int kCols = 160;
            constexpr int kRows = 96;
            Grid identity = random_grid(0, DType::kBF16, kCols, kCols, 0);
            for (int i = 0; i < kCols; ++i) identity.set(i, i, 1);
            const Weights weights = make(3, format.shape(1, kRows, kCols));
            const auto load = [&](Rig& on) -> RowwiseOp::Calls {
              return {[&on, weight = on.load(weights.source())](Tensors t) {
                on.backend().mx_linear({t[0], weight, t[1]});
              }};
            };
            check_rowwise(
                rig, {{{"x", identity},
                       {"the weights, transposed", Grid(DType::kBF16, kCols, kRows), Tolerance{}}},
                      load,
                      9});
          }};
}

struct Mixture {
  int experts = 0;
  int top_k = 0;
  int width = 0;
  int inner = 0;
  bool rounds = false;
  Format routed = kMicroFP4;
  Format shared = kMicroFP8;
  Maker make = varied;
  int judged_rows = 37;
  ExpertRange held;  // If any, a rank has only these.

  MatrixShape gate_up(const Format& format, int count) const {
    return format.shape(count, 2 * inner, width, true);
  }
  MatrixShape down(const Format& format, int count) const {
    return format.shape(count, width, inner);
  }

  // The limit cuts off about a tenth of the products. Biases repeat, so equal logits can tie.
  MxExpertsArgs load(Rig& rig) const {
    std::vector<float> bias(experts);
    for (int i = 0; i < experts; ++i)
      bias[i] = 0.17F * static_cast<float>(random_below(7, i, 3) - 1);
    const auto bank = [&](uint64_t seed, const Format& format, int count) {
      return ExpertBank{rig.load(make(seed, gate_up(format, count)).source()),
                        rig.load(make(seed + 1, down(format, count)).source())};
    };
    MxExpertsArgs args{.bias = rig.constant(bias),
                       .scale = 1.5F,
                       .limit = 1.25F,
                       .routed = bank(10, routed, held.count > 0 ? held.count : experts),
                       .shared = bank(20, shared, 1),
                       .rounds = rounds,
                       .shared_share = held.count > 0 ? 0.5F : 1};
    args.routed.first = held.first;
    return args;
  }
};

void run_experts(Rig& rig, MxExpertsArgs args, Tensors t) {
  args.x = t[0];
  args.logits = t[1];
  args.ids = t[2];
  args.out = t[3];
  rig.backend().mx_experts(args);
}

// Rows 0 to 4 are random, and the next nine are hard.
Grid router_logits(int rows, int experts) {
  Grid logits = random_grid(2, DType::kF32, rows, experts, 2);
  for (int row = 5; row < std::min(rows, 14); ++row) {
    for (int col = 0; col < experts; ++col) {
      const double logit = logits.at(row, col);
      logits.set(row, col,
                 row < 10    ? std::round(logit)
                 : row == 10 ? 0
                 : row == 11 ? logit + 100  // exp overflows.
                 : row == 12 ? logit - 18   // 1 + exp loses most bits.
                             : logit - 200);
    }
  }
  return logits;
}

Case mx_experts(const char* name, const Mixture& mixture) {
  return {"mx_experts", name, [=](Rig& rig) {
            const int rows = mixture.judged_rows;
            const Tolerance inner = product_tolerance(mixture.gate_up(mixture.routed, 1), false);
            const Tolerance tolerance =
                carried_through(mixture.rounds ? Rounding::kF8 : Rounding::kNone, inner) +
                product_tolerance(mixture.down(mixture.routed, 1), false);
            const Grid x = random_activations(1, rows, mixture.width);
            const auto load = [&](Rig& on) -> RowwiseOp::Calls {
              return {[&on, args = mixture.load(on)](Tensors t) { run_experts(on, args, t); }};
            };
            check_rowwise(rig, {{{"x", mixture.rounds ? rounded(x, Rounding::kF8) : x},
                                 {"logits", router_logits(rows, mixture.experts)},
                                 {"ids", Grid(DType::kI32, rows, mixture.top_k), Tolerance{}},
                                 {"out", Grid(DType::kBF16, rows, mixture.width), tolerance}},
                                load,
                                700,
                                microscaled_row_counts()});
          }};
}

void route_non_finite(Rig& rig) {
  for (const Mixture& mixture : {Mixture{384, 6, 32, 32}, Mixture{5, 4, 32, 32}}) {
    const MxExpertsArgs args = mixture.load(rig);
    for (const int rows : {6, 66}) {
      Grid values = random_grid(1, DType::kF32, rows, mixture.experts);
      for (int row = 0; row < rows; ++row) {
        const double odd = row % 3 == 0 ? std::nan("") : row % 3 == 1 ? INFINITY : -INFINITY;
        for (int col = 0; col < values.cols(); col += 1 + row % 2) values.set(row, col, odd);
      }
      const DeviceGrid x(rig, random_activations(2, rows, mixture.width));
      const DeviceGrid logits(rig, values);
      const DeviceGrid ids(rig, DType::kI32, rows, mixture.top_k);
      const DeviceGrid out(rig, DType::kBF16, rows, mixture.width);
      const std::vector tensors{x.tensor(), logits.tensor(), ids.tensor(), out.tensor()};
      rig.run([&] { run_experts(rig, args, tensors); });
      const Grid chosen = ids.read("ids");
      for (int row = 0; row < rows; ++row) {
        std::set<double> distinct;
        for (int slot = 0; slot < mixture.top_k; ++slot) {
          const double id = chosen.at(row, slot);
          ASSERT_TRUE(id >= 0 && id < mixture.experts && distinct.insert(id).second)
              << "Row " << row << " of " << rows << ", slot " << slot << ": expert " << id << " of "
              << mixture.experts;
        }
      }
    }
  }
}

std::vector<Case> all_cases() {
  const Maker dummy = Weights::dummy;
  std::vector<Case> cases{
      mx_norm("width32", 32, 1e-20F),
      mx_norm("width352", 352, 0.05F),
      mx_norm("width1280", 1280, 1e-20F),
      mx_norm("width5120", 5120, 1e-20F),

      mx_linear("large_fp8_wq_a", kMicroFP8, {1, 5120, 1792, dummy, 9}),
      mx_linear("large_fp8_wq_b", kMicroFP8, {1, 1280, 36864, dummy, 9, 200}),
      mx_linear("large_fp8_wo_a", kMicroFP8, {8, 4096, 1024, dummy, 9, 200}),
      mx_linear("large_fp8_wo_b", kMicroFP8, {1, 8192, 5120, dummy, 9}),
      mx_linear("large_fp4_k2304_n5120", kMicroFP4, {1, 2304, 5120, dummy, 9}),

      mx_experts("tiny", {8, 2, 128, 64}),
      mx_experts("tiny_rounds", {8, 2, 128, 64, true}),
      mx_experts("top1", {3, 1, 32, 32}),
      mx_experts("all_chosen_rounds", {4, 4, 96, 32, true}),
      mx_experts("ragged", {21, 3, 352, 160}),
      mx_experts("ragged_rounds", {21, 3, 160, 224, true}),
      mx_experts("fp8_routed_fp4_shared", {5, 2, 160, 96, false, kMicroFP8, kMicroFP4}),
      mx_experts("dummy_rounds", {6, 3, 224, 96, true, kMicroFP4, kMicroFP8, dummy}),
      mx_experts(
          "held_by_a_rank",
          {.experts = 9, .top_k = 3, .width = 96, .inner = 64, .rounds = true, .held = {2, 4}}),
      mx_experts("experts384_top6", {384, 6, 64, 32}),
      mx_experts("experts1024_top31", {kMostMxExperts, kMostMxSlots - 1, 32, 32, true}),
      mx_experts("large_flash_rounds", {384, 6, 5120, 2304, true, kMicroFP4, kMicroFP8, dummy, 4}),
      {"mx_experts", "non_finite_logits", route_non_finite, Case::kKnownAnswer},
  };
  for (const Format& format : {kMicroFP8, kMicroFP4}) {
    cases.push_back(expansion(format.named("expansion"), format, varied));
    cases.push_back(expansion(format.named("expansion_dummy"), format, dummy));
    cases.push_back(mx_linear(format.named("k32_n32"), format, {1, 32, 32}));
    cases.push_back(mx_linear(format.named("k96_n160"), format, {1, 96, 160}));
    cases.push_back(mx_linear(format.named("k512_n256"), format, {1, 512, 256}));
    cases.push_back(mx_linear(format.named("k1056_n352"), format, {1, 1056, 352}));
    cases.push_back(mx_linear(format.named("k5152_n96"), format, {1, 5152, 96}));
    cases.push_back(mx_linear(format.named("groups2_k1024_n32"), format, {2, 1024, 32}));
    cases.push_back(mx_linear(format.named("groups3_k160_n96"), format, {3, 160, 96}));
    cases.push_back(mx_linear(format.named("groups3_dummy"), format, {3, 224, 160, dummy}));
  }
  return cases;
}

const std::vector<Case> kCases = all_cases();

}  // namespace
}  // namespace plait::conformance
