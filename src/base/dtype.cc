#include "base/dtype.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

namespace plait {
namespace {

template <typename T>
T load(const void* data, size_t index) {
  T value;
  std::memcpy(&value, static_cast<const std::byte*>(data) + index * sizeof(T), sizeof(T));
  return value;
}

}  // namespace

std::string_view name_of(DType type) {
  constexpr std::array<std::string_view, 9> kNames{"BF16", "F16", "F32",     "F8_E4M3", "I32",
                                                   "I8",   "U8",  "F8_E8M0", "F8_E5M2"};
  return kNames.at(static_cast<size_t>(type));
}

float f16_to_float(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t rest = (bits & 0x7fffU) << 13;
  if ((bits & 0x7c00U) == 0x7c00U) return std::bit_cast<float>(sign | 0x7f800000U | rest);
  return std::bit_cast<float>(sign | rest) * 0x1p112F;  // Rebiases subnormals too.
}

float e4m3_to_float(uint8_t bits) {
  if ((bits & 0x7fU) == 0x7fU) return std::numeric_limits<float>::quiet_NaN();
  return std::bit_cast<float>(((bits & 0x80U) << 24) | ((bits & 0x7fU) << 20)) * 0x1p120F;
}

uint8_t float_to_e4m3(float value) {
  if (std::isnan(value)) return 0x7f;
  const uint32_t sign = std::signbit(value) ? 0x80U : 0U;
  const float magnitude = std::min(std::fabs(value), kE4M3Max);
  if (magnitude < 0x1p-6F) {
    return static_cast<uint8_t>(sign | static_cast<uint32_t>(std::nearbyint(magnitude * 0x1p9F)));
  }
  const auto bits = std::bit_cast<uint32_t>(magnitude);
  const uint32_t rounded = (bits + 0x7ffffU + ((bits >> 20) & 1U)) >> 20;
  return static_cast<uint8_t>(sign | (rounded - (120U << 3)));
}

float e2m1_to_float(uint8_t bits) {
  constexpr std::array kMagnitudes{0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  return (bits & 8) != 0 ? -kMagnitudes[bits & 7] : kMagnitudes[bits & 7];
}

float e8m0_to_float(uint8_t bits) {
  return bits == 0xff ? std::numeric_limits<float>::quiet_NaN() : std::ldexp(1.0F, bits - 127);
}

float load_as_float(const void* data, DType type, size_t index) {
  switch (type) {
    case DType::kBF16:
      return bf16_to_float(load<uint16_t>(data, index));
    case DType::kF16:
      return f16_to_float(load<uint16_t>(data, index));
    case DType::kF32:
      return load<float>(data, index);
    case DType::kF8E4M3:
      return e4m3_to_float(load<uint8_t>(data, index));
    case DType::kF8E5M2:
      return e5m2_to_float(load<uint8_t>(data, index));
    case DType::kE8M0:
      return e8m0_to_float(load<uint8_t>(data, index));
    case DType::kI8:
      return load<int8_t>(data, index);
    case DType::kU8:
      return load<uint8_t>(data, index);
    case DType::kI32:
      break;
  }
  return static_cast<float>(load<int32_t>(data, index));
}

}  // namespace plait
