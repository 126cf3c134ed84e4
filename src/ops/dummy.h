// The elements and scales of DummyWeights, which every back end makes for itself.
//
// With u = dummy_unit(seed, i), element i of all the matrices, in row-major order, is
//   kBF16               BF16(u · limit)
//   FP8                 E4M3(u · 448), or dummy_e5m2(u)
//   kInt8Row            u · 127, rounded to the nearest even
//   four bits           dummy_nibble(format, seed, i)
// Every zero is kInt4Zero, and every E4M3 scale is 1. All other scales are dummy_scale().
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "base/hash.h"
#include "ops/weights.h"

namespace plait {

PLAIT_HOST_DEVICE constexpr float dummy_unit(uint64_t seed, uint64_t index) {
  return 2 * unit_interval(keyed_bits(seed, index)) - 1;
}

// u · 448, cut down to three significant bits. Anything below 2⁻¹⁴ counts as that.
PLAIT_HOST_DEVICE constexpr uint32_t dummy_e5m2(float unit) {
  constexpr int kRebias = (127 - 15) << 2;
  const auto bits = std::bit_cast<uint32_t>(unit * kE4M3Max);
  const int size = static_cast<int>(bits >> 21 & 0x3ffU) - kRebias;
  return (bits >> 24 & 0x80U) | (size < 4 ? 4 : size);
}

// Their mean is zero.
PLAIT_HOST_DEVICE constexpr uint32_t dummy_nibble(WeightFormat format, uint64_t seed,
                                                  uint64_t index) {
  const auto bits = static_cast<uint32_t>(keyed_bits(seed, index) >> 48);
  return format == WeightFormat::kInt4 ? 1 + (bits * 15 >> 16) : bits >> 12;
}

// Each gives the weights about the variance of kBF16's.
inline float dummy_scale(WeightFormat format, float limit) {
  switch (format) {
    case WeightFormat::kBF16:
      return 1;
    case WeightFormat::kFP8Block:
    case WeightFormat::kFP8Row:
      return limit / kE4M3Max;
    case WeightFormat::kFP8Tile:
      return std::exp2(std::round(std::log2(limit / kE4M3Max)));
    case WeightFormat::kInt8Row:
      return limit / 127;
    case WeightFormat::kInt4:
      return round_to_bf16(limit / 7.5F);
    case WeightFormat::kNVFP4:
      return limit / 5;
    case WeightFormat::kMXFP4:
      break;
  }
  return std::exp2(std::round(std::log2(limit / 5)));
}

}  // namespace plait
