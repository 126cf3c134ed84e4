// Scalar conversions and activations for kernels. None relies on subnormal FP32 values.
#pragma once

#include <bit>
#include <cstdint>
#include <sycl/sycl.hpp>

#include "base/dtype.h"

namespace plait::xpu {

inline float from_f16(uint32_t bits) {
  return sycl::bit_cast<sycl::half>(static_cast<uint16_t>(bits));
}

// Rounds to nearest, ties to even, and saturates.
inline uint16_t to_f16(float value) {
  constexpr float kLargest = 65504;
  const float held = sycl::fabs(value) > kLargest ? sycl::copysign(kLargest, value) : value;
  return sycl::bit_cast<uint16_t>(sycl::half(held));
}

// From the low byte. An F16 with the same exponent and fraction is 2⁸ too small, subnormals too.
// The two codes for NaN read as ±480.
inline float from_e4m3(uint32_t bits) {
  return from_f16((bits & 0x80U) << 8 | (bits & 0x7fU) << 7) * 0x1p8F;
}

inline float from_e5m2(uint32_t bits) { return from_f16(bits << 8); }

// The nearest E4M3 value, ties to even, saturating. NaN stays.
inline float round_to_e4m3(float value) {
  const float size = sycl::fabs(value) > kE4M3Max ? kE4M3Max : sycl::fabs(value);
  // Adding 2²⁰ times its power of two leaves room for only three bits of its fraction.
  const float power = std::bit_cast<float>(std::bit_cast<uint32_t>(size) & 0x7f800000U);
  const float shift = sycl::fmax(power, 0x1p-6F) * 0x1p20F;
  return sycl::copysign(size + shift - shift, value);
}

inline uint8_t to_e4m3(float value) {
  const uint32_t bits = to_f16(round_to_e4m3(value) * 0x1p-8F);
  return static_cast<uint8_t>((bits >> 8 & 0x80U) | (bits >> 7 & 0x7fU));
}

inline float sigmoid(float x) { return 1 / (1 + sycl::exp(-x)); }
inline float silu(float x) { return x / (1 + sycl::exp(-x)); }

// What RMS normalisation multiplies by.
inline float inverse_rms(float squares, int width, float epsilon) {
  return 1 / sycl::sqrt(squares / static_cast<float>(width) + epsilon);
}

}  // namespace plait::xpu
