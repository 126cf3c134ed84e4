// Making a row ready for products: normalised, quantised, and filled up to whole steps.
//
// Work   A work-group for each row. A lane takes 8 columns at a time, so a sub-group takes a block.
// Order  A lane sums its squares first to last, and Thread::sum_group the lanes. How many
//        sub-groups there are depends on the width alone.
#pragma once

#include "backends/xpu/sycl/products/panels.h"
#include "ops/linear.h"

namespace plait::xpu {

// As many as can take a row's blocks in equal rounds.
inline int sub_groups_for(int cols) {
  const int blocks = ceil_div(cols, kScaleBlock);
  return ceil_div(blocks, ceil_div(blocks, kMostSubGroups));
}

// E4M3 values are held as BF16, since that is what the engines multiply.
struct Prepared {
  Tensor values;  // BF16 or INT8
  Tensor scales;  // F32, one for each row or for each block of it. Empty if it is not quantised.
};

struct Preparing {
  static constexpr int kEach = kScaleBlock / kLanes;
  using Values = std::array<float, kEach>;

  Tensor x;
  Norm norm;
  Tensor factors;  // If not empty, each row of x stands for BF16(factor · x) for each of these.
  Tensor plain;    // Either output may be empty, and wider than x.
  Prepared quantized;
  WeightFormat format = WeightFormat::kBF16;
  InputRule rule;

  // Gives it the outputs for a matrix, from `take(cols, dtype)`.
  template <typename Take>
  Prepared aim_at(const MatrixShape& shape, const Take& take) {
    const int cols = round_up(x.cols, kStep);
    if (!shape.quantizes_input()) return {plain = take(cols, DType::kBF16)};
    format = shape.format;
    rule = shape.input;
    const int scales = format == WeightFormat::kFP8Block ? ceil_div(cols, kScaleBlock) : 1;
    return quantized = {take(cols, format == WeightFormat::kInt8Row ? DType::kI8 : DType::kBF16),
                        take(scales, DType::kF32)};
  }

  int rows() const { return x.rows * std::max(factors.cols, 1); }

  // Runs `body(col)` in whole sub-groups, so also for some columns beyond the width.
  template <typename Body>
  void sweep(Thread thread, const Body& body) const {
    for (int block = thread.sub_group(); block * kScaleBlock < x.cols; block += thread.sub_groups())
      body(block * kScaleBlock + thread.lane() * kEach);
  }

  Values read(int row, int col) const {
    Chunk<uint16_t> bits{};
    if (col < x.cols) bits = x.row<Chunk<uint16_t>>(row / std::max(factors.cols, 1))[col / kEach];
    Values values;
#pragma unroll
    for (int i = 0; i < kEach; ++i) values[i] = bf16_to_float(bits[i]);
    return values;
  }

  Values read_scaled(int row, int col, float factor) const {
    Values values = read(row, col);
    if (col >= x.cols) return values;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const float weight = norm.weight != nullptr ? norm.weight[col + i] : 1;
      values[i] = round_to_bf16(values[i] * factor * weight);
    }
    return values;
  }

  static float range_of(const Values& values) {
    float range = kMinActivationRange;
#pragma unroll
    for (const float value : values) range = sycl::fmax(range, sycl::fabs(value));
    return range;
  }

  static void write(const Tensor& out, int row, int col, const Values& values) {
    Chunk<uint16_t> bits;
#pragma unroll
    for (int i = 0; i < kEach; ++i) bits[i] = float_to_bf16(values[i]);
    if (col < out.cols) out.row<Chunk<uint16_t>>(row)[col / kEach] = bits;
  }

  void quantize(int row, int col, Values values, float scale) const {
    const float inverse = 1 / scale;
    if (format != WeightFormat::kInt8Row) {
#pragma unroll
      for (float& value : values) value = round_to_e4m3(value * inverse);
      return write(quantized.values, row, col, values);
    }
    uint64_t bytes = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const float whole = sycl::rint(values[i] * inverse) + static_cast<float>(rule.zero);
      const auto held = static_cast<int32_t>(sycl::fmin(sycl::fmax(whole, -128.0F), 127.0F));
      bytes |= uint64_t{static_cast<uint8_t>(held)} << 8 * i;
    }
    if (col < quantized.values.cols) quantized.values.row<uint64_t>(row)[col / kEach] = bytes;
  }

  // By a work-group of sub_groups_for(x.cols).
  [[gnu::always_inline]] void run(Thread thread, int row) const {
    float factor = factors.empty() ? 1 : factors.row<float>(row / factors.cols)[row % factors.cols];
    if (norm.weight != nullptr) {
      float squares = 0;
      sweep(thread, [&](int col) {
        for (const float value : read(row, col)) squares = sycl::fma(value, value, squares);
      });
      factor = inverse_rms(thread.sum_group(squares), x.cols, norm.epsilon);
    }

    const bool blocks = format == WeightFormat::kFP8Block;
    const bool quantizes = !quantized.scales.empty();
    float scale = rule.scale;
    if (quantizes && !blocks && rule.kind == InputRule::kDynamic) {
      float range = 0;
      sweep(thread,
            [&](int col) { range = sycl::fmax(range, range_of(read_scaled(row, col, factor))); });
      scale = thread.max_group(range) / (format == WeightFormat::kInt8Row ? 127 : kE4M3Max);
    }

    sweep(thread, [&](int col) {
      const Values values = read_scaled(row, col, factor);
      write(plain, row, col, values);
      if (!quantizes) return;
      if (blocks) scale = thread.max_lanes(range_of(values)) / kE4M3Max;
      if (blocks ? thread.lane() == 0 : col == 0)
        quantized.scales.row<float>(row)[col / kScaleBlock] = scale;
      quantize(row, col, values, scale);
    });
  }
};

}  // namespace plait::xpu
