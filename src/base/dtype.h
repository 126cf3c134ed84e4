// Element types, and exact scalar conversions between them and float.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace plait {

enum class DType : uint8_t { kBF16, kF16, kF32, kF8E4M3, kI32, kI8, kU8, kE8M0, kF8E5M2 };

constexpr size_t size_of(DType type) {
  switch (type) {
    case DType::kF8E4M3:
    case DType::kF8E5M2:
    case DType::kI8:
    case DType::kU8:
    case DType::kE8M0:
      return 1;
    case DType::kBF16:
    case DType::kF16:
      return 2;
    case DType::kF32:
    case DType::kI32:
      return 4;
  }
  return 0;
}

// As safetensors spells it: "BF16", "F8_E4M3".
std::string_view name_of(DType type);

constexpr float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Rounds to nearest, ties to even.
constexpr uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return 0x7fc0;
  return static_cast<uint16_t>((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

constexpr float round_to_bf16(float value) { return bf16_to_float(float_to_bf16(value)); }

float f16_to_float(uint16_t bits);

inline constexpr float kE4M3Max = 448.0F;

float e4m3_to_float(uint8_t bits);

// Rounds to nearest, ties to even, and saturates at ±448.
uint8_t float_to_e4m3(float value);

// The high byte of an F16.
inline float e5m2_to_float(uint8_t bits) { return f16_to_float(bits << 8); }

// From the low four bits: a sign, and one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
float e2m1_to_float(uint8_t bits);

// 2^(bits − 127). 255 is NaN.
float e8m0_to_float(uint8_t bits);

// Element `index` of a host array, which need not be aligned.
float load_as_float(const void* data, DType type, size_t index);

}  // namespace plait
