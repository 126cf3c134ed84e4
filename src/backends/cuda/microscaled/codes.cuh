// Words of E4M3 and E2M1 codes whose bits lie so that few instructions make BF16 pairs of them. A
// code keeps its exponent's bits, normal or not, so the pair is too small by a power of two.
#pragma once

#include "backends/cuda/matmul/expand.cuh"

namespace plait::cuda::mx {

inline constexpr int kE4M3Shortfall = 120;
inline constexpr int kE2M1Shortfall = 126;

// From four bytes. The first pair lies where it is needed, and the second in the gaps.
__device__ inline uint32_t spread_e4m3(uint32_t bytes) {
  uint32_t word = 0;
  for (int i = 0; i < 2; ++i) {
    const uint32_t first = bytes >> 8 * i;
    const uint32_t second = first >> 16;
    word |= ((first & 0x80) << 8 | (first & 0x7f) << 4 | (second & 0x80) << 4 |
             (second & 0x70) << 8 | (second & 0xf))
            << 16 * i;
  }
  return word;
}

__device__ __forceinline__ void widen_e4m3(uint32_t word, uint32_t scale, uint32_t* pairs) {
  using namespace expand;
  pairs[0] = times(word & 0x87f0 * kBoth, scale);
  pairs[1] = times(masked_or<0x80f0 * kBoth>(word << 4, word >> 4 & 0x700 * kBoth), scale);
}

// The word is from spread_e2m1.
__device__ __forceinline__ void widen_e2m1(uint32_t word, uint32_t scale, uint32_t* pairs) {
  expand::e2m1_pairs(word, pairs);
#pragma unroll
  for (int i = 0; i < 4; ++i) pairs[i] = expand::times(pairs[i], scale);
}

}  // namespace plait::cuda::mx
