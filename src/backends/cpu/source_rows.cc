#include "backends/cpu/source_rows.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "ops/dummy.h"

namespace plait::cpu {

const uint8_t* SourceRow::elements(uint16_t* buffer) const {
  if (part_ == nullptr) {
    make_dummy(buffer);
    return reinterpret_cast<const uint8_t*>(buffer);
  }
  const int bits = bits_of(shape_.format);
  const int64_t row_bytes = shape_.cols * size_of(part_->dtype) / (bits == 4 ? 2 : 1);
  const uint8_t* data = static_cast<const uint8_t*>(part_->data) + index_ * row_bytes;
  if (bits < 16 || part_->dtype == DType::kBF16) return data;
  for (int k = 0; k < shape_.cols; ++k) {
    buffer[k] = float_to_bf16(load_as_float(data, part_->dtype, k));
  }
  return reinterpret_cast<const uint8_t*>(buffer);
}

void SourceRow::make_dummy(uint16_t* buffer) const {
  const auto [seed, limit] = *source_.dummy;
  const WeightFormat format = shape_.format;
  const int cols = shape_.cols;
  const int64_t first = index_ * cols;
  auto* bytes = reinterpret_cast<uint8_t*>(buffer);
  if (format == WeightFormat::kBF16) {
    for (int k = 0; k < cols; ++k) buffer[k] = float_to_bf16(dummy_unit(seed, first + k) * limit);
  } else if (format == WeightFormat::kInt8Row) {
    constexpr float kRounder = 0x1.8p23F;  // Leaves the nearest integer in a sum's low bits.
    for (int k = 0; k < cols; ++k) {
      bytes[k] = std::bit_cast<uint32_t>(dummy_unit(seed, first + k) * 127 + kRounder);
    }
  } else if (bits_of(format) == 8) {
    for (int k = 0; k < cols; ++k) bytes[k] = float_to_e4m3(dummy_unit(seed, first + k) * kE4M3Max);
  } else {
    for (int k = 0; k < cols; k += 2) {
      bytes[k / 2] =
          dummy_nibble(format, seed, first + k) | dummy_nibble(format, seed, first + k + 1) << 4;
    }
  }
}

float SourceRow::row_scale() const {
  return part_ != nullptr ? part_->row_scales[index_]
                          : dummy_scale(shape_.format, source_.dummy->limit);
}

float SourceRow::group_scale(int group) const {
  if (part_ != nullptr) return load_as_float(part_->scales, part_->scale_dtype, group_index(group));
  return dummy_scale(shape_.format, source_.dummy->limit);
}

uint8_t SourceRow::group_code(int group) const {
  if (part_ != nullptr) return static_cast<const uint8_t*>(part_->scales)[group_index(group)];
  if (shape_.format == WeightFormat::kNVFP4) return float_to_e4m3(1);
  return std::bit_cast<uint32_t>(group_scale(group)) >> 23;
}

uint8_t SourceRow::zero(int group) const {
  return part_ != nullptr ? part_->zeros[group_index(group)] : kInt4Zero;
}

int64_t SourceRow::group_index(int group) const {
  const int64_t row = index_ / shape_.scale_rows();
  return row * ceil_div(shape_.cols, shape_.scale_cols()) + group;
}

SourceRows::SourceRows(const MatrixSource& source) : source_(source) {
  const WeightFormat format = source.shape.format;
  int64_t rows = 0;
  for (const MatrixPart& part : source.parts) {
    PLAIT_CHECK((format == WeightFormat::kBF16) == (size_of(part.dtype) > 1));
    PLAIT_CHECK(format != WeightFormat::kNVFP4 || part.scale_dtype == DType::kF8E4M3);
    PLAIT_CHECK(format != WeightFormat::kMXFP4 || part.scale_dtype == DType::kE8M0);
    ends_.push_back(rows += part.rows);
  }
  PLAIT_CHECK(source.dummy || rows == int64_t{source.shape.count} * source.shape.rows);
}

SourceRow SourceRows::operator[](int64_t row) const {
  if (source_.dummy) return {source_, nullptr, row};
  const auto end = std::upper_bound(ends_.begin(), ends_.end(), row);
  const MatrixPart& part = source_.parts[end - ends_.begin()];
  return {source_, &part, row - (*end - part.rows)};
}

}  // namespace plait::cpu
