// Keyed random bits with no generator state.
#pragma once

#include <cstdint>

#include "base/portable.h"

namespace plait {

// A bijection in which every input bit reaches every output bit (SplitMix64's finaliser).
PLAIT_HOST_DEVICE constexpr uint64_t mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

// Draw number `index` of the stream named by `key`. The result can key another stream.
PLAIT_HOST_DEVICE constexpr uint64_t keyed_bits(uint64_t key, uint64_t index) {
  return mix64(mix64(key) + (index + 1) * 0x9e3779b97f4a7c15ULL);
}

// Uniform on the open interval (0, 1), from the top 23 bits.
PLAIT_HOST_DEVICE constexpr float unit_interval(uint64_t bits) {
  return (static_cast<float>(bits >> 41) + 0.5F) * 0x1p-23F;
}

}  // namespace plait
