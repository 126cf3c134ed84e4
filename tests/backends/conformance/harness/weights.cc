#include "backends/conformance/harness/weights.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "backends/conformance/harness/grid.h"
#include "ops/dummy.h"

namespace plait::conformance {
namespace {

using Bytes = std::vector<uint8_t>;

constexpr int kFiniteE4M3Sizes = 127;

float limit_for(const MatrixShape& shape) {
  return std::sqrt(3.0F / static_cast<float>(shape.cols));
}

uint32_t encode(float value, DType dtype) {
  if (dtype == DType::kBF16) return float_to_bf16(value);
  if (dtype == DType::kF8E4M3) return float_to_e4m3(value);
  if (dtype == DType::kF32) return std::bit_cast<uint32_t>(value);
  if (dtype == DType::kE8M0) return std::bit_cast<uint32_t>(value) >> 23;
  if (size_of(dtype) == 1) return static_cast<uint32_t>(std::lrint(value));
  const auto rebiased = std::bit_cast<uint32_t>(value * 0x1p-112F);  // To F16, truncating.
  return (rebiased >> 16 & 0x8000U) | (rebiased >> 13 & 0x7fffU);
}

const uint8_t* keep_unaligned(Bytes& bytes, const std::vector<float>& values, DType dtype) {
  const size_t size = size_of(dtype);
  bytes.resize(1 + values.size() * size);
  for (size_t i = 0; i < values.size(); ++i) {
    const uint32_t bits = encode(values[i], dtype);
    std::memcpy(&bytes[1 + i * size], &bits, size);
  }
  return bytes.data() + 1;
}

// Makes the parts of one source. Unless `varied`, they hold its dummy weights.
class PartMaker {
 public:
  PartMaker(uint64_t seed, const MatrixShape& shape, DType stored, bool varied)
      : seed_(seed), shape_(shape), stored_(stored), varied_(varied) {}

  MatrixSource source() {
    MatrixSource source{.shape = shape_};
    const int first_rows = shape_.scale_rows() > 1 ? shape_.scale_rows() : 37;
    for (int section = 0; section < shape_.sections(); ++section) {
      for (int first = 0; first < shape_.section_rows(); first += source.parts.back().rows) {
        const int rest = shape_.section_rows() - first;
        source.parts.push_back(next_part(first > 0 ? rest : std::min(rest, first_rows)));
      }
    }
    return source;
  }

 private:
  struct Storage {
    Bytes data;
    Bytes scales;
    Bytes zeros;
    std::vector<float> row_scales;
  };

  MatrixPart next_part(int rows) {
    const auto storage = std::make_shared<Storage>();
    MatrixPart part{.dtype = element_dtype(), .rows = rows, .owner = storage};
    std::vector<float> values(size_t{1} * rows * shape_.cols / (part.dtype == DType::kU8 ? 2 : 1));
    for (float& value : values) value = next_value();
    part.data = keep_unaligned(storage->data, values, part.dtype);
    if (has_row_scales(shape_.format)) {
      storage->row_scales = scales_around(scale(), rows);
      part.row_scales = storage->row_scales.data();
    }
    if (shape_.scale_cols() > 0) add_group_scales(part, *storage);
    return part;
  }

  DType element_dtype() const {
    if (shape_.format == WeightFormat::kBF16) return stored_;
    if (shape_.format == WeightFormat::kInt8Row) return DType::kI8;
    if (shape_.e5m2) return DType::kF8E5M2;
    return bits_of(shape_.format) == 8 ? DType::kF8E4M3 : DType::kU8;
  }

  // An element, or a byte that holds two, or an E5M2 element's code.
  float next_value() {
    if (bits_of(shape_.format) == 4) {
      const uint32_t low = next_nibble();
      return static_cast<float>(low | next_nibble() << 4);
    }
    const uint64_t index = index_++;
    const float unit = dummy_unit(seed_, index);
    if (shape_.format == WeightFormat::kBF16) return unit * limit_for(shape_);
    if (shape_.microscaled && varied_) {
      return std::copysign(e4m3_to_float(random_below(~seed_, index, kFiniteE4M3Sizes)), unit);
    }
    if (shape_.e5m2) return static_cast<float>(dummy_e5m2(unit));
    if (shape_.format != WeightFormat::kInt8Row) return unit * kE4M3Max;
    return varied_ ? static_cast<float>(random_below(seed_, index, 256) - 128) : unit * 127;
  }

  uint32_t next_nibble() {
    return varied_ ? random_below(seed_, index_++, 16)
                   : dummy_nibble(shape_.format, seed_, index_++);
  }

  void add_group_scales(MatrixPart& part, Storage& storage) {
    const bool nvfp4 = shape_.format == WeightFormat::kNVFP4;
    const int groups = ceil_div(shape_.cols, shape_.scale_cols());
    const int rows = ceil_div(part.rows, shape_.scale_rows());
    std::vector<float> scales = scales_around(nvfp4 ? 1 : scale(), rows * groups);
    for (int row = 0; nvfp4 && varied_ && row < rows; ++row) {
      // Block scales span all of E4M3, with its subnormals.
      const float shift = row % 3 == 0 ? 0x1p8F : row % 3 == 1 ? 1 : 0x1p-7F;
      for (int group = 0; group < groups; ++group) scales[row * groups + group] *= shift;
      storage.row_scales[row] /= shift;
    }
    for (size_t i = 0; shape_.microscaled && varied_ && i < scales.size(); ++i) {
      scales[i] = std::ldexp(scale(), random_below(seed_ + index_, i, 4) - 2);
    }
    const bool powers = shape_.microscaled || shape_.format == WeightFormat::kMXFP4;
    part.scale_dtype = nvfp4 ? DType::kF8E4M3 : powers ? DType::kE8M0 : stored_;
    part.scales = keep_unaligned(storage.scales, scales, part.scale_dtype);
    if (!shape_.zeros) return;
    std::vector<float> zeros(scales.size(), kInt4Zero);
    for (size_t i = 0; varied_ && i < zeros.size(); ++i) {
      zeros[i] = static_cast<float>(random_below(~seed_, index_ + i, 17));
    }
    part.zeros = keep_unaligned(storage.zeros, zeros, DType::kU8);
  }

  float scale() const { return dummy_scale(shape_.format, limit_for(shape_)); }

  std::vector<float> scales_around(float middle, int count) {
    return varied_ ? random_floats(seed_ + index_ + draws_++, count, middle / 2, middle * 1.5F)
                   : std::vector<float>(count, middle);
  }

  uint64_t seed_;
  MatrixShape shape_;
  DType stored_;
  bool varied_;
  uint64_t index_ = 0;  // Of the next element.
  uint64_t draws_ = 0;
};

}  // namespace

MatrixShape Format::shape(int count, int rows, int cols, bool gated) const {
  const bool whole_row = weights == WeightFormat::kInt4 && group == 0;
  return {weights, count,       rows, cols, gated, input, whole_row ? cols : group,
          zeros,   microscaled, e5m2};
}

Weights Weights::random(uint64_t seed, const MatrixShape& shape, DType stored) {
  constexpr uint64_t kLargeBytes = 4 << 20;
  if (shape.bytes() > kLargeBytes) return dummy(seed, shape);
  Weights weights;
  weights.source_ = PartMaker(seed, shape, stored, true).source();
  return weights;
}

Weights Weights::dummy(uint64_t seed, const MatrixShape& shape) {
  Weights weights;
  weights.source_ = {.shape = shape, .dummy = DummyWeights{seed, limit_for(shape)}};
  return weights;
}

Weights Weights::dummy_as_parts(uint64_t seed, const MatrixShape& shape) {
  Weights weights;
  weights.source_ = PartMaker(seed, shape, DType::kF32, false).source();
  return weights;
}

}  // namespace plait::conformance
