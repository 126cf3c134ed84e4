#include "ops/rounding.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

namespace plait {
namespace {

float scale_of(Rounding rounding, uint8_t code) {
  return rounding == Rounding::kN4 ? e4m3_to_float(code) : e8m0_to_float(code);
}

template <size_t kCodes>
std::array<float, kCodes> values_of(float (*decode)(uint8_t)) {
  std::array<float, kCodes> values;
  for (size_t code = 0; code < kCodes; ++code) values[code] = decode(code);
  return values;
}

}  // namespace

void EntryFormat::encode(const float* values, std::byte* entry) const {
  if (!packed()) {
    if (dtype == DType::kF32) return void(std::memcpy(entry, values, bytes()));
    std::transform(values, values + width, reinterpret_cast<uint16_t*>(entry), float_to_bf16);
    return;
  }
  auto* codes = reinterpret_cast<uint8_t*>(entry);
  uint8_t* scales = codes + code_bytes();
  for (const float* end = values + width; values < end; values += group(), ++scales) {
    float largest = 0;
    for (int i = 0; i < group(); ++i) largest = std::max(largest, std::fabs(values[i]));
    *scales = rounding == Rounding::kN4 ? float_to_e4m3(std::max(largest, kLeastN4Range) / kE2M1Max)
                                        : scale_code(rounding, largest);
    const float scale = scale_of(rounding, *scales);
    for (int i = 0; i < group(); i += 2) {
      const float even = values[i] / scale;
      const float odd = values[i + 1] / scale;
      if (rounding == Rounding::kF8) {
        *codes++ = float_to_e4m3(even);
        *codes++ = float_to_e4m3(odd);
      } else {
        *codes++ = e2m1_code(even) | e2m1_code(odd) << 4;
      }
    }
  }
}

void EntryFormat::decode(const std::byte* entry, float* values) const {
  static const auto kE4M3 = values_of<256>(e4m3_to_float);
  static const auto kE2M1 = values_of<16>(e2m1_to_float);
  if (!packed()) {
    if (dtype == DType::kF32) return void(std::memcpy(values, entry, bytes()));
    const auto* halves = reinterpret_cast<const uint16_t*>(entry);
    std::transform(halves, halves + width, values, bf16_to_float);
    return;
  }
  const auto* codes = reinterpret_cast<const uint8_t*>(entry);
  for (int first = 0; first < width; first += group()) {
    const float scale = scale_of(rounding, codes[code_bytes() + first / group()]);
    for (int i = first; i < first + group(); ++i) {
      values[i] = scale * (rounding == Rounding::kF8 ? kE4M3[codes[i]]
                                                     : kE2M1[codes[i / 2] >> i % 2 * 4 & 15]);
    }
  }
}

void round_groups(Rounding rounding, std::span<float> values) {
  if (rounding == Rounding::kNone) return;
  const EntryFormat format{kMicroGroup, rounding};
  std::array<std::byte, kMicroGroup + 1> entry;
  for (size_t first = 0; first < values.size(); first += kMicroGroup) {
    format.encode(&values[first], entry.data());
    format.decode(entry.data(), &values[first]);
  }
}

}  // namespace plait
