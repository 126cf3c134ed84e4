// Matrix products, with the norm, quantisation and residual that go with them in a model.
#include <string>
#include <vector>

#include "harness.h"

namespace plait::bench {
namespace {

enum class Role : uint8_t { kInput, kOutput, kHead };

struct Product {
  std::string name;
  Role role;
  MatrixShape shape;
};

void time_product(Case& c, const Product& product, int rows) {
  const MatrixShape& shape = product.shape;
  const int outputs = shape.section_rows();
  const Tensor x = c.random(rows, shape.cols);
  const Tensor out =
      c.random(rows, outputs, product.role == Role::kHead ? DType::kF32 : DType::kBF16);
  const Norm norm{.weight = c.floats(std::vector<float>(shape.cols, 1)), .epsilon = 1e-6F};
  const Cost cost{.bytes = static_cast<double>(shape.bytes()) +
                           rows * (2.0 * shape.cols + 1.0 * size_of(out.dtype) * outputs),
                  .flops = 2.0 * rows * shape.rows * shape.cols};
  std::vector<Matrix> weights(Case::cold_copies(cost.bytes));
  for (Matrix& weight : weights) weight = c.random_matrix(shape);
  c.time(cost, static_cast<int>(weights.size()), [&](int copy) {
    const Projection projection{.weight = &weights[copy], .out = out};
    if (product.role == Role::kOutput) {
      c.backend().linear({.x = x, .projection = projection, .accumulate = true});
    } else {
      c.backend().norm_linear({.x = x, .norm = norm, .projections = {&projection, 1}});
    }
  });
}

void add_cases(Suite& suite) {
  constexpr WeightFormat kFp8 = WeightFormat::kFP8Block;
  constexpr WeightFormat kBf16 = WeightFormat::kBF16;
  const std::vector<Product> products = {
      {"35B/delta_in", Role::kInput, {kFp8, 1, 12288, 2048}},
      {"35B/attention_in", Role::kInput, {kFp8, 1, 9216, 2048}},
      {"35B/out", Role::kOutput, {kFp8, 1, 2048, 4096}},
      {"35B/head", Role::kHead, {kBf16, 1, 248320, 2048}},
      {"27B/delta_in", Role::kInput, {kFp8, 1, 16384, 5120}},
      {"27B/out", Role::kOutput, {kFp8, 1, 5120, 6144}},
      {"27B/gate_up", Role::kInput, {kFp8, 1, 34816, 5120, true}},
      {"27B/down", Role::kOutput, {kFp8, 1, 5120, 17408}},
      {"0.8B/gate_up", Role::kInput, {kBf16, 1, 7168, 1024, true}},
      {"0.8B/down", Role::kOutput, {kBf16, 1, 1024, 3584}}};
  for (const Product& product : products) {
    for (const int rows : {1, 32, 256, 8192}) {
      if (product.role == Role::kHead && rows > 256) continue;  // Only sampled rows meet it.
      const std::string format = product.shape.format == kFp8 ? "/fp8/" : "/bf16/";
      suite.add("linear/" + product.name + format + std::to_string(rows),
                [&](Case& c) { time_product(c, product, rows); });
    }
  }
}

const Family kFamily(add_cases);

}  // namespace
}  // namespace plait::bench
