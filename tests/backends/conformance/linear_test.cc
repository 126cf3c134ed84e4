// rms_norm, linear, and the fused ops made of them.
#include "backends/conformance/harness/rowwise.h"
#include "backends/conformance/harness/suite.h"
#include "backends/conformance/harness/tolerances.h"
#include "backends/conformance/harness/weights.h"

namespace plait::conformance {
namespace {

using Tensors = std::span<const Tensor>;

struct Product {
  Format format = kBF16;
  int n = 0;
  bool gated = false;
  bool bias = false;
  DType out = DType::kBF16;

  MatrixShape shape(int k) const { return format.shape(1, n, k, gated); }

  Operand output(int rows, const Tolerance& tolerance) const {
    const int cols = gated ? n / 2 : n;
    return {"out of " + std::to_string(cols), Grid(out, rows, cols), tolerance,
            cols % 8 == 0 ? Rows::kAligned : Rows::kUnaligned};
  }

  Projection load(Rig& rig, uint64_t seed, int k) const {
    return {.weight = rig.load(Weights::random(seed, shape(k), format.stored).source()),
            .bias = bias ? rig.constant(random_floats(seed, n, -1, 1)) : nullptr};
  }
};

// The reference's time goes with the weights' size, and the host's with the outputs'.
int distinct_rows(int64_t n, int k) { return n * k > 1'000'000 ? 6 : 37; }
int max_rows(int n) { return n > 100'000 ? 17 : n > 20'000 ? 300 : 1100; }

Norm load_norm(Rig& rig, int width) {
  return {rig.constant(random_floats(9, width, 0.5F, 1.5F)), 0.01F};
}

Case rms_norm(const char* name, int width) {
  return {"rms_norm", name, [=](Rig& rig) {
            const auto load = [&](Rig& on) -> RowwiseOp::Calls {
              return {[&on, norm = load_norm(on, width)](Tensors t) {
                on.backend().rms_norm({t[0], norm, t[1]});
              }};
            };
            check_rowwise(rig, {{{"x", random_activations(1, 37, width)},
                                 {"out", Grid(DType::kBF16, 37, width), kScalarMath}},
                                load});
          }};
}

Case linear(const std::string& name, int k, const Product& product, bool accumulate = false) {
  return {"linear", name, [=](Rig& rig) {
            const int rows = distinct_rows(product.n, k);
            Operand out =
                product.output(rows, product_tolerance(product.shape(k), rig.short_fp8_sums()));
            if (accumulate) {
              out.values = random_grid(2, DType::kBF16, rows, product.n);
              out.alignment = Rows::kAligned;
            }
            const auto load = [&](Rig& on) -> RowwiseOp::Calls {
              return {[&on, accumulate, loaded = product.load(on, 3, k)](Tensors t) {
                on.backend().linear({t[0], {loaded.weight, loaded.bias, t[1]}, accumulate});
              }};
            };
            check_rowwise(
                rig, {{{"x", random_activations(1, rows, k)}, out}, load, max_rows(product.n)});
          }};
}

Case norm_linear(const std::string& name, int k, const std::vector<Product>& products) {
  return {"norm_linear", name, [=](Rig& rig) {
            const int rows = distinct_rows(products[0].n, k);
            RowwiseOp op{.operands = {{"x", random_activations(1, rows, k)}},
                         .max_rows = max_rows(products[0].n)};
            for (const Product& product : products) {
              const MatrixShape shape = product.shape(k);
              op.operands.push_back(
                  product.output(rows, carried_into(shape, kScalarMath) +
                                           product_tolerance(shape, rig.short_fp8_sums())));
            }
            op.load = [&](Rig& on) -> RowwiseOp::Calls {
              std::vector<Projection> loaded;
              loaded.reserve(products.size());
              for (const Product& product : products) {
                loaded.push_back(product.load(on, 3 + loaded.size(), k));
              }
              const auto call = [&on, loaded, norm = load_norm(on, k)](Tensors t, bool fused) {
                std::vector<Projection> projections = loaded;
                for (size_t i = 0; i < projections.size(); ++i) projections[i].out = t[i + 1];
                const NormLinearArgs args{t[0], norm, projections};
                fused ? on.backend().norm_linear(args) : on.backend().Backend::norm_linear(args);
              };
              return {[call](Tensors t) { call(t, true); }, [call](Tensors t) { call(t, false); }};
            };
            check_rowwise(rig, op);
          }};
}

Case mlp(const std::string& name, const Format& format, int width, int inner) {
  return {"mlp", name, [=](Rig& rig) {
            const Product gate_up{.format = format, .n = 2 * inner, .gated = true};
            const Product down{.format = format, .n = width};
            Tolerance tolerance = kScalarMath;
            for (const MatrixShape& shape : {gate_up.shape(width), down.shape(inner)}) {
              tolerance =
                  carried_into(shape, tolerance) + product_tolerance(shape, rig.short_fp8_sums());
            }
            const auto load = [&](Rig& on) -> RowwiseOp::Calls {
              const MlpArgs fixed{.norm = load_norm(on, width),
                                  .gate_up = gate_up.load(on, 3, width).weight,
                                  .down = down.load(on, 4, inner).weight};
              const auto call = [&on, fixed](Tensors t, bool fused) {
                MlpArgs args = fixed;
                args.x = t[0];
                fused ? on.backend().mlp(args) : on.backend().Backend::mlp(args);
              };
              return {[call](Tensors t) { call(t, true); }, [call](Tensors t) { call(t, false); }};
            };
            const int rows = distinct_rows(gate_up.n, width);
            check_rowwise(rig, {{{"x", random_activations(1, rows, width), tolerance}}, load});
          }};
}

constexpr Format kInt8Coarse{"", WeightFormat::kInt8Row, {InputRule::kStatic, 0.04F}};

const Case kCases[] = {
    rms_norm("width8", 8),
    rms_norm("width576", 576),
    rms_norm("width5120", 5120),

    linear("bf16_k256_n256", 256, {.n = 256}),
    linear("bf16_k576_n257_bias", 576, {.n = 257, .bias = true}),
    linear("bf16_k576_n257_to_f32", 576,
           {.format = kBF16.stored_as(DType::kF32), .n = 257, .out = DType::kF32}),
    linear("bf16_k8_n1", 8, {.n = 1, .bias = true, .out = DType::kF32}),
    linear("bf16_k40_n24_from_f16", 40, {.format = kBF16.stored_as(DType::kF16), .n = 24}),
    linear("bf16_k200_n576_accumulate_bias", 200, {.n = 576, .bias = true}, true),
    linear("bf16_k4104_n72_accumulate", 4104, {.n = 72}, true),
    linear("bf16_k576_n400_gated", 576, {.n = 400, .gated = true}),
    linear("fp8_k256_n256", 256, {.format = kFP8, .n = 256}),
    linear("fp8_k576_n257_bias", 576, {.format = kFP8, .n = 257, .bias = true}),
    linear("fp8_k576_n257_to_f32", 576,
           {.format = kFP8.stored_as(DType::kF32), .n = 257, .out = DType::kF32}),
    linear("fp8_k40_n24", 40, {.format = kFP8, .n = 24}),
    linear("fp8_k200_n576_accumulate_bias", 200, {.format = kFP8, .n = 576, .bias = true}, true),
    linear("fp8_k4104_n72_accumulate", 4104, {.format = kFP8, .n = 72}, true),
    linear("fp8_k576_n400_gated", 576, {.format = kFP8, .n = 400, .gated = true}),
    linear("large_35b_output", 4096, {.format = kFP8, .n = 2048}, true),
    linear("large_35b_head", 2048, {.n = 248320, .out = DType::kF32}),
    linear("large_27b_output_fp8", 6144, {.format = kFP8, .n = 5120}, true),
    linear("large_27b_down_bf16", 17408, {.n = 5120}, true),

    norm_linear("bf16_bias", 576, {{.n = 264, .bias = true}}),
    norm_linear("bf16_to_f32", 192, {{.n = 257, .out = DType::kF32}}),
    norm_linear("fp8_and_bf16", 576, {{.format = kFP8, .n = 392}, {.n = 12}}),
    norm_linear("three", 256,
                {{.format = kFP8, .n = 128},
                 {.format = kFP8, .n = 144, .gated = true},
                 {.n = 9, .bias = true, .out = DType::kF32}}),
    // Projections may share a quantised input only if their rules are equal.
    norm_linear("mixed_int8_rules", 200,
                {{.format = kInt8, .n = 72},
                 {.format = kInt8Static, .n = 40},
                 {.format = kInt8StaticZero, .n = 33, .bias = true},
                 {.format = kInt8Coarse, .n = 16},
                 {.format = kInt8A16, .n = 24},
                 {.format = kInt8, .n = 8}}),
    norm_linear("mixed_fp8_row_and_block", 328,
                {{.format = kFP8Row, .n = 72},
                 {.format = kFP8, .n = 136},
                 {.format = kFP8RowStatic, .n = 48, .gated = true},
                 {.format = kFP8A16, .n = 24},
                 {.format = kInt8, .n = 9, .out = DType::kF32}}),
    norm_linear("mixed_int4_nvfp4_mxfp4", 288,
                {{.format = kInt4G128Zeros, .n = 136},
                 {.format = kNVFP4, .n = 40},
                 {.format = kFP8Row, .n = 64},
                 {.format = kMXFP4, .n = 24},
                 {.n = 12}}),
    norm_linear("large_35b_int8_dynamic_delta_input_all", 2048,
                {{.format = kInt8, .n = 12288}, {.format = kInt8, .n = 64}}),
    norm_linear("large_35b_nvfp4_head", 2048,
                {{.format = kNVFP4, .n = 248320, .out = DType::kF32}}),
    norm_linear("large_35b_delta_input", 2048, {{.format = kFP8, .n = 12288}, {.n = 64}}),
    norm_linear("large_27b_attention_input", 5120, {{.n = 14336}}),

    mlp("bf16", kBF16, 576, 200),
    mlp("fp8", kFP8, 256, 384),
    mlp("fp8_partial_blocks", kFP8, 576, 200),
    mlp("large_27b_fp8", kFP8, 5120, 17408),
};

// No width here is a multiple of 128, so the last group of scales is short.
std::vector<Case> format_cases() {
  std::vector<Case> cases;
  for (const Format& f : kFormats) {
    cases.insert(
        cases.end(),
        {linear(f.named("bias"), f.cols(328), {.format = f, .n = 257, .bias = true}),
         linear(f.named("tiny_to_f32"), f.cols(24), {.format = f, .n = 19, .out = DType::kF32}),
         linear(f.named("deep_accumulate"), f.cols(2056), {.format = f, .n = 40, .bias = true},
                true),
         linear(f.named("gated"), f.cols(200), {.format = f, .n = 272, .gated = true}),
         norm_linear(f.named("and_bf16"), f.cols(264), {{.format = f, .n = 136}, {.n = 12}}),
         mlp(f.name, f, f.cols(200), f.cols(136))});
  }
  for (const Format& f : kLargeFormats) {
    const std::string large = "large_35b_" + f.named("");
    cases.insert(cases.end(), {linear(large + "output", 4096, {.format = f, .n = 2048}, true),
                               norm_linear(large + "delta_input", 2048,
                                           {{.format = f, .n = 12288}, {.n = 64}})});
  }
  for (const Format& f : {kInt8, kInt4G128}) {
    cases.push_back(mlp(std::string("large_27b_") + f.name, f, 5120, 17408));
  }
  return cases;
}

const std::vector<Case> kFormatCases = format_cases();

}  // namespace
}  // namespace plait::conformance
