#include "backends/conformance/harness/weights.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "backends/conformance/harness/grid.h"
#include "ops/dummy.h"

namespace plait::conformance {
namespace {

float limit_for(const MatrixShape& shape) {
  return std::sqrt(3.0F / static_cast<float>(shape.cols));
}

uint32_t encode(float value, DType dtype) {
  if (dtype == DType::kBF16) return float_to_bf16(value);
  if (dtype == DType::kF8E4M3) return float_to_e4m3(value);
  if (dtype == DType::kF32) return std::bit_cast<uint32_t>(value);
  const auto rebiased = std::bit_cast<uint32_t>(value * 0x1p-112F);  // To F16, truncating.
  return (rebiased >> 16 & 0x8000U) | (rebiased >> 13 & 0x7fffU);
}

}  // namespace

Weights Weights::random(uint64_t seed, const MatrixShape& shape, DType stored) {
  constexpr uint64_t kLargeBytes = 4 << 20;
  if (shape.bytes() > kLargeBytes) return dummy(seed, shape);
  Weights weights;
  weights.source_.shape = shape;
  weights.add_parts(seed, stored, true);
  return weights;
}

Weights Weights::dummy(uint64_t seed, const MatrixShape& shape) {
  Weights weights;
  weights.source_ = {.shape = shape, .dummy = DummyWeights{seed, limit_for(shape)}};
  return weights;
}

Weights Weights::dummy_as_parts(uint64_t seed, const MatrixShape& shape) {
  Weights weights;
  weights.source_.shape = shape;
  weights.add_parts(seed, DType::kF32, false);
  return weights;
}

void Weights::add_parts(uint64_t seed, DType stored, bool vary_scales) {
  const MatrixShape& shape = source_.shape;
  const bool fp8 = shape.format == WeightFormat::kFP8Block;
  const float limit = limit_for(shape);
  uint64_t index = 0;
  for (int section = 0; section < shape.sections(); ++section) {
    for (int first = 0; first < shape.section_rows();) {
      const int rest = shape.section_rows() - first;
      const int rows = first > 0 ? rest : std::min(rest, fp8 ? kScaleBlock : 37);
      std::vector<float> values(size_t{1} * rows * shape.cols);
      for (float& value : values) value = dummy_unit(seed, index++) * (fp8 ? kE4M3Max : limit);
      MatrixPart part{.dtype = fp8 ? DType::kF8E4M3 : stored, .rows = rows};
      part.data = keep(values, part.dtype);
      if (fp8) {
        const float scale = limit / kE4M3Max;
        const int blocks = ceil_div(rows, kScaleBlock) * ceil_div(shape.cols, kScaleBlock);
        part.scale_dtype = stored;
        part.scales =
            keep(vary_scales ? random_floats(seed + index, blocks, scale / 2, scale * 1.5F)
                             : std::vector<float>(blocks, scale),
                 stored);
      }
      source_.parts.push_back(part);
      first += rows;
    }
  }
}

const void* Weights::keep(const std::vector<float>& values, DType dtype) {
  const size_t size = size_of(dtype);
  const auto bytes = std::make_shared<std::vector<uint8_t>>(1 + values.size() * size);
  storage_.emplace_back(bytes);
  uint8_t* unaligned = bytes->data() + 1;
  for (size_t i = 0; i < values.size(); ++i) {
    const uint32_t bits = encode(values[i], dtype);
    std::memcpy(unaligned + i * size, &bits, size);
  }
  return unaligned;
}

}  // namespace plait::conformance
