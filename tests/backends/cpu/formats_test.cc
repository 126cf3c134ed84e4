// The edges of the weight formats, which random weights do not reach, with exact answers.
#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "backends/cpu/backend.h"

namespace plait::cpu {
namespace {

std::unique_ptr<Backend> backend_for(const std::string& set) {
  auto backend = make_backend({.threads = 1, .instruction_set = set});
  backend->scratch().reserve(backend->device(), 1 << 20);
  return backend;
}

// The first output for `rows` copies of x. One row and three take different kernels.
float product(Backend& backend, const Matrix& matrix, const std::vector<uint16_t>& x, int rows) {
  std::vector<uint16_t> copies;
  for (int r = 0; r < rows; ++r) copies.insert(copies.end(), x.begin(), x.end());
  std::vector<float> out(rows);
  const LinearArgs args{
      Tensor::dense(copies.data(), DType::kBF16, rows, matrix.shape.cols),
      {.weight = &matrix, .out = Tensor::dense(out.data(), DType::kF32, rows, 1)}};
  backend.linear(args);
  return out.back();
}

void expect_weights(const MatrixSource& source, const std::vector<float>& want) {
  for (const std::string& set : instruction_sets()) {
    const auto backend = backend_for(set);
    const Matrix matrix = backend->load_matrix(source);
    for (size_t k = 0; k < want.size(); ++k) {
      std::vector<uint16_t> x(want.size());
      x[k] = float_to_bf16(1);
      for (const int rows : {1, 3}) {
        ASSERT_EQ(product(*backend, matrix, x, rows), want[k]) << set << ", column " << k;
      }
    }
  }
}

constexpr float kOne = 1;

uint8_t finite_e4m3(int code) { return (code & 0x7f) == 0x7f ? 0 : code; }

TEST(Formats, EveryE4M3CodeExpandsExactly) {
  std::vector<uint8_t> codes(256);
  std::vector<float> want(codes.size());
  for (int code = 0; code < 256; ++code) {
    codes[code] = finite_e4m3(code);
    want[code] = e4m3_to_float(codes[code]);
  }
  expect_weights(
      {{WeightFormat::kFP8Row, 1, 1, 256, false, {InputRule::kBF16}},
       {{.data = codes.data(), .dtype = DType::kF8E4M3, .rows = 1, .row_scales = &kOne}}},
      want);
}

TEST(Formats, EveryNVFP4CodeAndScaleExpandExactly) {
  constexpr int kScales = 127;  // The finite ones that are not negative. A zero follows them.
  std::vector<uint8_t> codes;
  std::vector<uint8_t> scales;
  std::vector<float> want;
  for (int scale = 0; scale <= kScales; ++scale) {
    scales.push_back(finite_e4m3(scale));
    for (int code = 0; code < 16; ++code) {
      if (code % 2 == 0) codes.push_back(code | (code + 1) << 4);
      want.push_back(e2m1_to_float(code) * e4m3_to_float(scales.back()));
    }
  }
  expect_weights({{WeightFormat::kNVFP4, 1, 1, static_cast<int>(want.size())},
                  {{codes.data(), DType::kU8, 1, scales.data(), DType::kF8E4M3, &kOne}}},
                 want);
}

// With the largest operands, a product of byte pairs would saturate 16 bits.
TEST(Formats, TheLargestIntegerSumIsExactAndADeeperOneIsRefused) {
  constexpr int kCols = 1 << 16;
  const std::vector<int8_t> weights(kCols + 8, -128);
  const std::vector<uint16_t> x(kCols, float_to_bf16(255));
  MatrixSource source{
      {WeightFormat::kInt8Row, 1, 1, kCols, false, {InputRule::kStatic, 1, -128}},
      {{.data = weights.data(), .dtype = DType::kI8, .rows = 1, .row_scales = &kOne}}};
  for (const std::string& set : instruction_sets()) {
    const auto backend = backend_for(set);
    EXPECT_EQ(product(*backend, backend->load_matrix(source), x, 3), -128.0 * 255 * kCols) << set;
  }
  source.shape.cols += 8;
  EXPECT_THROW(make_backend()->load_matrix(source), ConfigError);
}

TEST(Formats, EachKindOfKernelIsNamedWithItsInstructionSet) {
  for (const std::string& set : instruction_sets()) {
    const auto backend = backend_for(set);
    const std::string plain = backend->describe_kernel({});
    const std::string integers = backend->describe_kernel({WeightFormat::kInt8Row});
    EXPECT_NE(plain.find(set), std::string::npos) << plain;
    EXPECT_NE(integers.find(set), std::string::npos) << integers;
    EXPECT_NE(plain, integers);
    EXPECT_NE(plain, backend->describe_kernel({WeightFormat::kNVFP4}));
  }
}

}  // namespace
}  // namespace plait::cpu
