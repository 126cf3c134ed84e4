// What all products do with a panel: four warps expand its slabs, and then write its results.
#pragma once

#include "backends/cuda/microscaled/codes.cuh"
#include "backends/cuda/microscaled/product.h"
#include "backends/cuda/ptx/vectors.cuh"
#include "backends/cuda/ptx/wgmma_registers.cuh"

namespace plait::cuda::mx {

inline constexpr int kSwizzleBytes = 1024;
// In shared memory a row of x is a slab wide, and swizzled as ptx/hopper.cuh describes.
inline constexpr int kLineBytes = 2 * kSlabCols;

__device__ __forceinline__ int line_place(int row, int piece) {
  return row * kLineBytes + (piece ^ row % 8) * 16;
}
__device__ __forceinline__ int panel_thread() {
  return static_cast<int>(threadIdx.x % kWarpgroupSize);
}

// The left operands of a slab's four products.
template <bool kFP4>
__device__ __forceinline__ void expand_slab(const std::byte* slab, uint32_t (&out)[4][4]) {
  using expand::load;
  const int thread = panel_thread();
  const std::byte* own_scales =
      slab + element_bytes(kFP4) + (kFP4 ? thread / 4 * 4 : thread / kWarpSize * 8);
  uint32_t words[2][4];
  uint32_t scales[2];
  if constexpr (kFP4) {
    const auto all = load<uint4>(slab + 16 * thread);
    words[0][0] = all.x, words[0][1] = all.y, words[1][0] = all.z, words[1][1] = all.w;
    const auto exponents = load<uint32_t>(own_scales);
    scales[0] = __byte_perm(exponents, 0, 0x4140) << 7;
    scales[1] = __byte_perm(exponents, 0, 0x4342) << 7;
  } else {
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      const auto all = load<uint4>(slab + 16 * (thread + (thread / kWarpSize + group) * kWarpSize));
      words[group][0] = all.x, words[group][1] = all.y, words[group][2] = all.z,
      words[group][3] = all.w;
    }
    const auto both = load<uint2>(own_scales);
    scales[0] = both.x, scales[1] = both.y;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int group = i / 2;
    const int row = i % 2;
    const uint32_t scale = expand::of_row(scales[group], row);
    uint32_t pairs[4];
    if constexpr (kFP4) {
      widen_e2m1(words[group][row], scale, pairs);
    } else {
      widen_e4m3(words[group][row], scale, pairs);
      widen_e4m3(words[group][2 + row], scale, pairs + 2);
    }
#pragma unroll
    for (int pair = 0; pair < 4; ++pair)
      out[2 * group + pair / 2][pair % 2 * 2 + row] = pairs[pair];
  }
}

// Starts those products on Hopper.
template <int kCount>
__device__ __forceinline__ void start_slab(float (&sums)[kCount], uint32_t (&weights)[4][4],
                                           uint64_t x) {
#pragma unroll
  for (int i = 0; i < 16; ++i) asm volatile("" : "+r"(weights[i / 4][i % 4])::"memory");
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < 4; ++step) wgmma_from_registers(sums, weights[step], x + 2 * step);
  wgmma_commit();
}

// A panel's results, turned around in shared memory. A word is two outputs in BF16, or one gated
// output in FP32.
template <int kRows>
struct alignas(16) Results {
  static constexpr int kPitch = 36;

  uint32_t words[kRows][kPitch];
  int rows[kRows];
  float weights[kRows];

  // Where the tile's rows go. It must come before a barrier that `write` follows.
  __device__ __forceinline__ void look_up(const Product& p, const Tile& tile) {
    for (int i = panel_thread(); i < tile.rows; i += kWarpgroupSize) {
      rows[i] = p.output_row(tile, i);
      if (p.weight.gated) weights[i] = p.lists.weights[tile.first + i];
    }
  }

  // `sums` are a thread's accumulators: four for every eight rows.
  template <int kCount>
  __device__ __forceinline__ void put(const Product& p, const float (&sums)[kCount], float factor) {
    uint32_t* own = &words[2 * (panel_thread() % 4)][panel_thread() / 4];
    if (p.weight.gated) {
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        const float gate = fminf(sums[i / 2 * 4 + i % 2] * factor, p.limit);
        const float up = fminf(fmaxf(sums[i / 2 * 4 + i % 2 + 2] * factor, -p.limit), p.limit);
        own[(i / 2 * 8 + i % 2) * kPitch] = __float_as_uint(silu(gate) * up);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        own[(i / 2 * 8 + i % 2) * kPitch] =
            pack_bf16(sums[i / 2 * 4 + i % 2] * factor, sums[i / 2 * 4 + i % 2 + 2] * factor);
      }
    }
  }

  __device__ __forceinline__ void write(const Product& p, const Tile& tile, int panel) const {
    const bool gated = p.weight.gated;
    const int shift = gated ? 2 : 3;  // From a piece to its row.
    const int piece = panel_thread() & ((1 << shift) - 1);
    const int col = ((panel << shift) + piece) * 8;
    const bool inside = col < (gated ? p.weight.rows / 2 : p.weight.rows);
    const int first_col = p.listed() ? 0 : tile.matrix * p.weight.rows;
    // Whole warps go round together.
#pragma unroll 2
    for (int i = panel_thread() >> shift; i < round_up(tile.rows, 8);
         i += kWarpgroupSize >> shift) {
      float values[8];
      if (gated) {
        load_values(reinterpret_cast<const float*>(&words[i][8 * piece]), values);
#pragma unroll
        for (float& value : values) value *= weights[i];
      } else {
        unpack_bf16(*reinterpret_cast<const uint4*>(&words[i][4 * piece]), values);
      }
      const uint4 rounded = round_piece(values, p.rounds);
      if (inside && i < tile.rows) piece_of(p.out, rows[i], first_col + col) = rounded;
    }
  }
};

}  // namespace plait::cuda::mx
