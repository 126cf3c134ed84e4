#include "checkpoint/conversion.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "base/format.h"

namespace plait {
namespace {

// The value of each byte of an eight-bit format, or of each nibble of a four-bit one.
using Codes = std::array<float, 256>;

Codes codes_of(const MatrixShape& shape) {
  const WeightFormat format = shape.format;
  Codes codes{};
  for (int code = 0; code < 256; ++code) {
    const auto byte = static_cast<uint8_t>(code);
    codes[code] = format == WeightFormat::kInt8Row ? load_as_float(&byte, DType::kI8, 0)
                  : format == WeightFormat::kInt4  ? static_cast<float>(code)
                  : bits_of(format) == 4           ? e2m1_to_float(byte)
                  : shape.e5m2                     ? e5m2_to_float(byte)
                                                   : e4m3_to_float(byte);
  }
  return codes;
}

void widen_row(const MatrixPart& part, size_t row, std::span<float> out) {
  const auto* bytes =
      static_cast<const uint8_t*>(part.data) + row * out.size() * size_of(part.dtype);
  if (part.dtype != DType::kBF16) {
    for (size_t k = 0; k < out.size(); ++k) out[k] = load_as_float(bytes, part.dtype, k);
    return;
  }
  for (size_t k = 0; k < out.size(); ++k) {
    uint16_t bits = 0;
    std::memcpy(&bits, bytes + 2 * k, 2);
    out[k] = bf16_to_float(bits);
  }
}

void expand_row(const MatrixShape& shape, const Codes& codes, const MatrixPart& part, size_t row,
                std::span<float> out) {
  if (shape.format == WeightFormat::kBF16) return widen_row(part, row, out);
  const int bits = bits_of(shape.format);
  const auto* bytes = static_cast<const uint8_t*>(part.data) + row * shape.cols * bits / 8;
  const int width = shape.scale_cols() > 0 ? shape.scale_cols() : shape.cols;
  const size_t scale_row = row / shape.scale_rows();
  size_t group = scale_row * ceil_div(shape.cols, width);
  for (int first = 0; first < shape.cols; first += width, ++group) {
    float scale = has_row_scales(shape.format) ? part.row_scales[row] : 1;
    if (shape.scale_cols() > 0) scale *= load_as_float(part.scales, part.scale_dtype, group);
    const int zero = shape.format != WeightFormat::kInt4 ? 0
                     : shape.zeros                       ? part.zeros[group]
                                                         : kInt4Zero;
    for (int k = first; k < std::min(first + width, shape.cols); ++k) {
      const int code = bits == 8 ? bytes[k] : bytes[k / 2] >> (k % 2 * 4) & 15;
      out[k] = (codes[code] - zero) * scale;
    }
  }
}

// Not finite if any value is not: magnitudes are ordered as their bits are, with NaN last.
float largest_magnitude(std::span<const float> values) {
  uint32_t largest = 0;
  for (const float value : values) {
    largest = std::max(largest, std::bit_cast<uint32_t>(value) & 0x7fffffffU);
  }
  return std::bit_cast<float>(largest);
}

// Returns the scale.
float quantize_row(std::span<const float> values, float largest, WeightFormat format,
                   uint8_t* out) {
  constexpr float kSmallestRange = 1e-30F;  // Keeps the scale a normal number.
  constexpr float kRounder = 0x1.8p23F;     // Adding it leaves the nearest integer in the low bits.
  const bool integers = format == WeightFormat::kInt8Row;
  const float scale = std::max(largest, kSmallestRange) / (integers ? 127 : kE4M3Max);
  for (const float value : values) {
    *out++ = integers ? static_cast<uint8_t>(std::bit_cast<uint32_t>(value / scale + kRounder))
                      : float_to_e4m3(value / scale);
  }
  return scale;
}

MatrixPart read_converted(const WeightRows& from, WeightFormat format, int first, int count) {
  const MatrixShape& shape = from.shape;
  const int lead = first % shape.scale_rows();
  const MatrixPart stored = from.reader(from.offset + first - lead, count + lead);
  const Codes codes = codes_of(shape);

  MatrixPart part{.dtype = format == WeightFormat::kBF16      ? DType::kBF16
                           : format == WeightFormat::kInt8Row ? DType::kI8
                                                              : DType::kF8E4M3,
                  .rows = count};
  const size_t row_bytes = shape.cols * size_of(part.dtype);
  auto* data = allocate<uint8_t>(part, count * row_bytes);
  float* scales = has_row_scales(format) ? allocate<float>(part, count) : nullptr;
  std::vector<float> values(shape.cols);
  for (int row = 0; row < count; ++row) {
    expand_row(shape, codes, stored, lead + row, values);
    const float largest = largest_magnitude(values);
    if (!std::isfinite(largest)) {
      throw ConfigError(
          str("Tensor {} holds {}. The file is damaged: download it again.", from.name, largest));
    }
    uint8_t* out = data + row * row_bytes;
    if (scales != nullptr) {
      scales[row] = quantize_row(values, largest, format, out);
    } else {
      std::ranges::transform(values, reinterpret_cast<uint16_t*>(out), float_to_bf16);
    }
  }
  part.data = data;
  part.row_scales = scales;
  return part;
}

}  // namespace

WeightRows convert(const WeightRows& rows, WeightFormat format) {
  WeightRows converted{
      .name = rows.name,
      .shape = {.format = format, .rows = rows.shape.rows, .cols = rows.shape.cols},
      .copies = true};
  if (rows.reader) {
    converted.reader = [rows, format](int first, int count) {
      return read_converted(rows, format, first, count);
    };
  }
  return converted;
}

}  // namespace plait
