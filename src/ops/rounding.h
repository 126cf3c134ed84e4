// Microscaled rounding: each group of consecutive values shares a scale s, and x becomes
// s · round(clamp(x / s)), with ties to even. With a the group's largest magnitude:
//
//   kF8  E4M3 in groups of 32; s is the least power of two with 448 s ≥ max(a, 10⁻⁴)
//   kF4  E2M1 in groups of 32; s is the least power of two with 6 s ≥ max(a, 6 · 2⁻¹²⁶)
//   kN4  E2M1 in groups of 16; s is E4M3(max(a, 6 · 2⁻⁹) / 6)
//
// BF16 holds every result exactly. So a product takes rounded inputs like any others, and it is the
// op before it that rounds: first to its output's type, and then as above.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

#include "base/dtype.h"
#include "base/portable.h"

namespace plait {

enum class Rounding : uint8_t { kNone, kF8, kF4, kN4 };

inline constexpr int kMicroGroup = 32;
inline constexpr float kE2M1Max = 6;
inline constexpr float kLeastN4Range = kE2M1Max * 0x1p-9F;

// The E8M0 scale of a kF8 or kF4 group.
PLAIT_HOST_DEVICE constexpr uint32_t scale_code(Rounding rounding, float largest) {
  const float top = rounding == Rounding::kF8 ? kE4M3Max : kE2M1Max;
  const float least = rounding == Rounding::kF8 ? 1e-4F : kE2M1Max * 0x1p-126F;
  const auto bits = std::bit_cast<int32_t>(largest > least ? largest : least);
  return ((bits - std::bit_cast<int32_t>(top) + 0x7fffff) >> 23) + 127;
}

// Of a value that has been divided by its scale. It saturates.
PLAIT_HOST_DEVICE constexpr uint32_t e2m1_code(float value) {
  const float size = value < 0 ? -value : value;
  const int steps = (size > 0.25F) + (size >= 0.75F) + (size > 1.25F) + (size >= 1.75F) +
                    (size > 2.5F) + (size >= 3.5F) + (size > 5);
  return steps | (value < 0 ? 8 : 0);
}

// How a vector is kept in a cache: as its codes and a byte for each scale, or else in `dtype`.
struct EntryFormat {
  int width = 0;
  Rounding rounding = Rounding::kNone;
  DType dtype = DType::kBF16;

  PLAIT_HOST_DEVICE constexpr bool packed() const { return rounding != Rounding::kNone; }
  PLAIT_HOST_DEVICE constexpr int group() const {
    return rounding == Rounding::kN4 ? kMicroGroup / 2 : kMicroGroup;
  }
  PLAIT_HOST_DEVICE constexpr int code_bytes() const {
    if (!packed()) return width * static_cast<int>(size_of(dtype));
    return rounding == Rounding::kF8 ? width : width / 2;
  }
  PLAIT_HOST_DEVICE constexpr int scale_bytes() const { return packed() ? width / group() : 0; }
  PLAIT_HOST_DEVICE constexpr int bytes() const { return code_bytes() + scale_bytes(); }

  // On the host: the codes, even ones in a byte's low half, and then the scales.
  void encode(const float* values, std::byte* entry) const;
  void decode(const std::byte* entry, float* values) const;
};

// In place. The size is a multiple of kMicroGroup.
void round_groups(Rounding rounding, std::span<float> values);

}  // namespace plait
