// route, experts and moe.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "backends/conformance/harness/rowwise.h"
#include "backends/conformance/harness/suite.h"
#include "backends/conformance/harness/tolerances.h"
#include "backends/conformance/harness/weights.h"

namespace plait::conformance {
namespace {

using Tensors = std::span<const Tensor>;

Case route(const char* name, const Routing& routing) {
  return {"route", name, [=](Rig& rig) {
            constexpr int kRows = 37;
            Grid logits = random_grid(1, DType::kF32, kRows, routing.logits(), 3);
            for (int col = 0; col < logits.cols(); ++col) {
              for (int row = 0; row < 8; ++row)
                logits.set(row, col, std::round(logits.at(row, col)));
              logits.set(8, col, 0);
              logits.set(9, col, logits.at(9, col) - 200);  // exp underflows without the maximum.
              logits.set(10, col, logits.at(10, col) + 200);
            }
            const auto load = [&](Rig& on) -> RowwiseOp::Calls {
              return {[&](Tensors t) { on.backend().route({t[0], routing, t[1], t[2]}); }};
            };
            check_rowwise(rig,
                          {{{"logits", logits},
                            {"ids", Grid(DType::kI32, kRows, routing.top_k), Tolerance{}},
                            {"weights", Grid(DType::kF32, kRows, routing.slots()), kScalarMath}},
                           load});
          }};
}

std::pair<Grid, Grid> run_route(Rig& rig, const Grid& logits, const Routing& routing) {
  const DeviceGrid input(rig, logits);
  const DeviceGrid ids(rig, DType::kI32, logits.rows(), routing.top_k);
  const DeviceGrid weights(rig, DType::kF32, logits.rows(), routing.slots());
  rig.run([&] { rig.backend().route({input.tensor(), routing, ids.tensor(), weights.tensor()}); });
  return {ids.read("ids"), weights.read("weights")};
}

void route_known_values(Rig& rig) {
  Grid logits(DType::kF32, 1, 5);
  int col = 0;
  for (const double odds : {2, 1, 5, 2, 3}) logits.set(0, col++, std::log(odds));
  for (const bool renormalize : {true, false}) {
    const auto [ids, weights] = run_route(rig, logits, {4, 2, renormalize, true});
    const double total = renormalize ? 7 : 10;
    EXPECT_EQ(ids.at(0, 0), 2);
    EXPECT_EQ(ids.at(0, 1), 0);
    EXPECT_NEAR(weights.at(0, 0), 5 / total, kScalarMath.peak);
    EXPECT_NEAR(weights.at(0, 1), 2 / total, kScalarMath.peak);
    EXPECT_NEAR(weights.at(0, 2), 0.75, kScalarMath.peak);
  }
}

void route_non_finite(Rig& rig) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  for (const Routing& routing : {Routing{256, 8, true, true}, Routing{5, 4}}) {
    Grid logits = random_grid(1, DType::kF32, 6, routing.logits());
    int row = 0;
    for (const double value : {std::nan(""), kInfinity, -kInfinity}) {
      for (int col = 0; col < logits.cols(); ++col) {
        logits.set(row, col, value);
        if (col != 3) logits.set(row + 1, col, value);
      }
      row += 2;
    }
    const Grid ids = run_route(rig, logits, routing).first;
    for (row = 0; row < ids.rows(); ++row) {
      std::vector<double> seen;
      for (int slot = 0; slot < routing.top_k; ++slot) {
        const double id = ids.at(row, slot);
        ASSERT_TRUE(id >= 0 && id < routing.experts && std::ranges::count(seen, id) == 0)
            << "Row " << row << " gives slot " << slot << " expert " << id << " after "
            << testing::PrintToString(seen);
        seen.push_back(id);
      }
    }
  }
}

struct Bank {
  Format format = kBF16;
  int inner = 0;  // 0: none.
};

struct Layer {
  int width = 0;
  int experts = 0;
  int top_k = 0;
  Bank routed;
  Bank shared;
  bool renormalize = true;
  int router_copies = 1;  // Of its distinct rows. More than one makes logits tie.
  ExpertActivation activation = ExpertActivation::kSiLU;
  bool biases = false;
  bool weight_on_input = false;  // Not for moe.
  ExpertRange held;              // If any, a rank has only these, and gives its part of the sum.

  Routing routing() const {
    return {experts, top_k, renormalize, shared.inner > 0, held.count > 0 ? 0.5F : 1};
  }
  int distinct_rows() const { return width > 1024 ? 16 : 37; }

  MatrixShape gate_up(const Bank& bank, int count) const {
    const bool gated = activation != ExpertActivation::kSquaredReLU;
    return bank.format.shape(count, (gated ? 2 : 1) * bank.inner, width, gated);
  }
  MatrixShape down(const Bank& bank, int count) const {
    return bank.format.shape(count, width, bank.inner);
  }

  ExpertBank load(Rig& rig, uint64_t seed, const Bank& bank, int count) const {
    if (bank.inner == 0) return {};
    const MatrixShape first = gate_up(bank, count);
    const auto bias = [&](int size) {
      return biases ? rig.constant(random_floats(seed + size, count * size, -1, 1)) : nullptr;
    };
    return {rig.load(Weights::random(seed, first, bank.format.stored).source()),
            rig.load(Weights::random(seed + 1, down(bank, count), bank.format.stored).source()),
            activation, bias(first.rows), bias(width)};
  }

  ExpertBank load_routed(Rig& rig) const {
    ExpertBank bank = load(rig, 10, routed, held.count > 0 ? held.count : experts);
    bank.first = held.first;
    return bank;
  }

  const Matrix* load_router(Rig& rig) const {
    const int rows = routing().logits();
    const Weights distinct = Weights::random(30, {.rows = rows / router_copies, .cols = width});
    MatrixSource source{.shape = {.rows = rows, .cols = width}};
    for (int copy = 0; copy < router_copies; ++copy) {
      for (const MatrixPart& part : distinct.source().parts) source.parts.push_back(part);
    }
    return rig.load(source);
  }

  // That of the coarser bank.
  Tolerance tolerance(const Rig& rig, bool normed) const {
    const Tolerance first = tolerance(rig, normed, routed);
    const Tolerance second = shared.inner > 0 ? tolerance(rig, normed, shared) : first;
    return {std::max(first.mean, second.mean), std::max(first.peak, second.peak)};
  }

  Tolerance tolerance(const Rig& rig, bool normed, const Bank& bank) const {
    MatrixShape first = gate_up(bank, 1);
    first.gated = true;  // A square multiplies two sums as well.
    const MatrixShape second = down(bank, 1);
    Tolerance inner = product_tolerance(first, rig.short_fp8_sums());
    if (normed) inner = inner + carried_into(first, kScalarMath);
    return carried_into(second, inner) + product_tolerance(second, rig.short_fp8_sums());
  }
};

// Half of the rows share one expert, so it gets a long run while others get few rows or none.
Grid random_ids(int rows, const Layer& layer) {
  Grid ids(DType::kI32, rows, layer.top_k);
  uint64_t draw = 0;
  for (int row = 0; row < rows; ++row) {
    std::vector<int> chosen;
    if (row % 2 == 0) chosen.push_back(layer.experts - 1);
    while (std::ssize(chosen) < layer.top_k) {
      const int id = random_below(5, draw++, layer.experts);
      if (std::ranges::count(chosen, id) == 0) chosen.push_back(id);
    }
    for (int slot = 0; slot < layer.top_k; ++slot) {
      ids.set(row, slot, chosen[(slot + row) % layer.top_k]);
    }
  }
  return ids;
}

Case experts(const std::string& name, const Layer& layer) {
  return {"experts", name, [=](Rig& rig) {
            const int rows = layer.distinct_rows();
            Grid weights = random_grid(2, DType::kF32, rows, layer.routing().slots(), 0.5F);
            const auto load = [&](Rig& on) -> RowwiseOp::Calls {
              return {[&on, &layer, routed = layer.load_routed(on),
                       shared = layer.load(on, 20, layer.shared, 1)](Tensors t) {
                on.backend().experts({t[0], t[1], t[2], routed, shared, t[3], layer.weight_on_input,
                                      layer.held.count == 0});
              }};
            };
            check_rowwise(rig, {{{"x", random_activations(1, rows, layer.width)},
                                 {"ids", random_ids(rows, layer)},
                                 {"weights", weights},
                                 {"residual", random_grid(3, DType::kBF16, rows, layer.width, 0.5F),
                                  layer.tolerance(rig, false)}},
                                load});
          }};
}

Case moe(const std::string& name, const Layer& layer) {
  return {"moe", name, [=](Rig& rig) {
            const auto load = [&](Rig& on) -> RowwiseOp::Calls {
              const MoeArgs fixed{.norm = {on.constant(random_floats(9, layer.width, 1, 2)), 0.01F},
                                  .router = layer.load_router(on),
                                  .routing = layer.routing(),
                                  .routed = layer.load_routed(on),
                                  .shared = layer.load(on, 20, layer.shared, 1)};
              const auto call = [&on, fixed](Tensors t, bool fused) {
                MoeArgs args = fixed;
                args.x = t[0];
                args.ids = t[1];
                if (t.size() > 2) args.part = t[2];
                fused ? on.backend().moe(args) : on.backend().Backend::moe(args);
              };
              return {[call](Tensors t) { call(t, true); }, [call](Tensors t) { call(t, false); }};
            };
            // Experts with nearly equal logits may swap slots, so the ids are judged through x.
            const int rows = layer.distinct_rows();
            RowwiseOp op{
                {{"x", random_activations(1, rows, layer.width), layer.tolerance(rig, true)},
                 {.name = "ids",
                  .values = Grid(DType::kI32, rows, layer.top_k),
                  .tolerance = Tolerance{},
                  .judged = false}},
                load};
            if (layer.held.count > 0) {
              op.operands.push_back({"part", Grid(DType::kBF16, rows, layer.width),
                                     std::exchange(op.operands[0].tolerance, std::nullopt)});
            }
            check_rowwise(rig, op);
          }};
}

constexpr Layer kPlain{128, 8, 2, {kBF16, 64}, {}, false};
constexpr Layer kAwkward{200, 5, 3, {kBF16, 72}, {kBF16, 136}};
constexpr Layer kBlocks{256, 16, 4, {kFP8, 128}, {kFP8, 128}};
constexpr Layer kPartialBlocks{320, 6, 2, {kFP8, 200}, {kBF16, 96}};
constexpr Layer kMany{64, 512, 10, {kBF16, 16}, {kBF16, 16}};
constexpr Layer kTies{128, 48, 5, {kBF16, 32}, {}, true, 3};
constexpr Layer kQwen35B{2048, 256, 8, {kFP8, 512}, {kFP8, 512}};
constexpr Layer kQwen30B{2048, 128, 8, {kBF16, 768}, {}};

const Case kCases[] = {
    route("e8_top2", {8, 2}),
    route("e5_top5_shared", {5, 5, true, true}),
    route("e60_top4_unnormalized_shared", {60, 4, false, true}),
    route("e256_top8_shared", {256, 8, true, true}),
    route("e512_top10_unnormalized", {512, 10, false}),
    {"route", "known_values", route_known_values, Case::kKnownAnswer},
    {"route", "non_finite", route_non_finite, Case::kKnownAnswer},

    experts("bf16", kPlain),
    experts("bf16_awkward_shared", kAwkward),
    experts("bf16_e512_top10", kMany),
    experts("fp8_shared", kBlocks),
    experts("fp8_partial_blocks_bf16_shared", kPartialBlocks),
    experts("large_35b_fp8", kQwen35B),

    moe("bf16", kPlain),
    moe("bf16_awkward_shared", kAwkward),
    moe("bf16_e512_top10", kMany),
    moe("bf16_tied_logits", kTies),
    moe("fp8_shared", kBlocks),
    moe("fp8_partial_blocks_bf16_shared", kPartialBlocks),
    moe("large_35b_fp8", kQwen35B),
    moe("large_30b_bf16", kQwen30B),
};

void add_both(std::vector<Case>& cases, const std::string& name, const Layer& layer) {
  cases.push_back(experts(name, layer));
  if (!layer.weight_on_input) cases.push_back(moe(name, layer));
}

void add_variants(std::vector<Case>& cases, const Format& f) {
  const Layer plain{f.cols(136), 5, 2, {f, f.cols(72)}, {f, f.cols(40)}};
  const auto add = [&](const char* name, ExpertActivation activation, bool biases, bool on_input) {
    Layer layer = plain;
    layer.activation = activation;
    layer.biases = biases;
    layer.weight_on_input = on_input;
    add_both(cases, f.named(name), layer);
  };
  add("gelu", ExpertActivation::kGELU, false, false);
  add("squared_relu_biases", ExpertActivation::kSquaredReLU, true, false);
  add("biases", ExpertActivation::kSiLU, true, false);
  add("weight_on_input", ExpertActivation::kSiLU, false, true);
}

std::vector<Case> format_cases() {
  std::vector<Case> cases;
  for (const Format& f : kFormats) {
    add_both(cases, f.named("shared"), {f.cols(200), 5, 2, {f, f.cols(136)}, {f, f.cols(40)}});
  }
  for (const Format& f : {kFP8Row, kInt8, kInt4G128, kNVFP4}) {
    add_both(cases, f.named("whole_blocks"), {256, 12, 3, {f, 128}, {f, 128}});
  }
  for (const auto& [f, other] : {std::pair{kInt8, kBF16},
                                 {kInt8Static, kInt8},
                                 {kFP8Row, kFP8},
                                 {kInt4G32Zeros, kBF16},
                                 {kNVFP4, kFP8RowStatic},
                                 {kMXFP4, kInt4G128}}) {
    add_both(cases, f.named("with_shared_") + other.name, {160, 6, 2, {f, 64}, {other, 160}});
  }
  for (const Format& f : {kBF16, kFP8, kInt8, kInt4G128}) {
    add_both(cases, f.named("held_by_a_rank"),
             {.width = 256,
              .experts = 12,
              .top_k = 3,
              .routed = {f, 128},
              .shared = {f, 128},
              .held = {4, 5}});
  }
  add_both(cases, kInt8.named("unshared"), {128, 8, 2, {kInt8, 64}, {}, false});
  for (const Format& f : {kBF16, kFP8, kInt8, kMXFP4}) add_variants(cases, f);
  for (const Format& f : kLargeFormats) {
    add_both(cases, std::string("large_35b_") + f.name, {2048, 256, 8, {f, 512}, {f, 512}});
  }
  cases.push_back(
      moe("large_35b_int4_g128_with_shared_bf16", {2048, 256, 8, {kInt4G128, 512}, {kBF16, 512}}));
  return cases;
}

const std::vector<Case> kFormatCases = format_cases();

}  // namespace
}  // namespace plait::conformance
