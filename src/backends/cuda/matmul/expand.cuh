// Products of pieces (weights/pieces.h) with BF16 rows. The weights are expanded in registers, and
// are the left operand of mma.sync, so eight rows cost no more than one.
//
// Order     A piece's partial sum takes its columns from first to last, 16 at a time. INT4 groups
//           of 128 or more are summed 128 columns at a time, and scaled afterwards.
// Roofline  The instructions that expand: 11 for each mma with such groups, and 15 otherwise.
//           Nearly all issue at half rate, so full memory speed would leave room for about 20.
#pragma once

#include "backends/cuda/ptx/common.cuh"
#include "backends/cuda/weights/pieces.h"

namespace plait::cuda {

// Eight E2M1 codes, even columns in the low half, spread so that few shifts bring each pair to
// BF16's sign bit and to the three bits around its binary point.
__device__ inline uint32_t spread_e2m1(uint32_t codes) {
  constexpr int kSigns[] = {15, 13, 9, 14};
  constexpr int kMagnitudes[] = {6, 3, 0, 10};
  uint32_t word = 0;
  for (int i = 0; i < 8; ++i) {
    const uint32_t code = codes >> 4 * i & 15;
    word |= ((code >> 3) << kSigns[i / 2] | (code & 7) << kMagnitudes[i / 2]) << i % 2 * 16;
  }
  return word;
}

// Likewise for integers: pair p is in nibbles p and p + 4.
__device__ inline uint32_t spread_nibbles(uint32_t nibbles) {
  uint32_t word = 0;
  for (int i = 0; i < 8; ++i) word |= (nibbles >> 4 * i & 15) << (i / 2 * 4 + i % 2 * 16);
  return word;
}

// And for four bytes: the first pair is in bytes 0 and 2.
__device__ inline uint32_t spread_bytes(uint32_t bytes) { return __byte_perm(bytes, 0, 0x3120); }

namespace expand {

constexpr uint32_t kBoth = 0x10001;
constexpr uint32_t k128 = 0x4300 * kBoth;  // Its last bit is worth 1.

__device__ constexpr uint32_t power_of_two(int exponent) { return ((127 + exponent) << 7) * kBoth; }

// (a & mask) | b, in one instruction.
template <uint32_t kMask>
__device__ __forceinline__ uint32_t masked_or(uint32_t a, uint32_t b) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(a), "n"(kMask), "r"(b));
  return result;
}

__device__ __forceinline__ __nv_bfloat162 as_pair(uint32_t bits) {
  return reinterpret_cast<const __nv_bfloat162&>(bits);
}
__device__ __forceinline__ uint32_t as_bits(__nv_bfloat162 pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}
__device__ __forceinline__ uint32_t times(uint32_t a, uint32_t b) {
  return as_bits(__hmul2_rn(as_pair(a), as_pair(b)));
}
__device__ __forceinline__ uint32_t minus(uint32_t a, uint32_t b) {
  return as_bits(__hsub2_rn(as_pair(a), as_pair(b)));
}
// Row g's half of a pair, or row g + 8's, twice.
__device__ __forceinline__ uint32_t of_row(uint32_t pair, int row) {
  return as_bits(row == 0 ? __low2bfloat162(as_pair(pair)) : __high2bfloat162(as_pair(pair)));
}

template <typename T>
__device__ __forceinline__ T load(const std::byte* from) {
  return *reinterpret_cast<const T*>(from);
}

// The left operands of a step's two products: pair p of row r is [p / 2][p % 2 · 2 + r].
using Fragments = uint32_t[2][4];

__device__ __forceinline__ uint32_t& pair_of(Fragments& out, int row, int pair) {
  return out[pair / 2][pair % 2 * 2 + row];
}

struct Int4Group {
  uint32_t scales;
  uint32_t zeros;  // With 128 added.

  __device__ Int4Group(const PieceFormat& format, const std::byte* piece, int group) {
    const std::byte* from =
        piece + kPieceElementBytes + group * 32 + threadIdx.x % kWarpSize / 4 * 4;
    scales = load<uint32_t>(from);
    zeros =
        format.zeros ? load<uint32_t>(from + format.int4_scale_bytes()) : k128 + kInt4Zero * kBoth;
  }

  template <bool kScaled>
  __device__ void expand(uint2 words, Fragments& out) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = i / 4;
      const uint32_t raised =
          masked_or<15 * kBoth>((row == 0 ? words.x : words.y) >> i % 4 * 4, k128);
      const uint32_t integers = minus(raised, of_row(zeros, row));
      pair_of(out, row, i % 4) = kScaled ? times(integers, of_row(scales, row)) : integers;
    }
  }
};

// Placed so, a code is its value times 2⁻¹²⁶, whether it is normal or not.
__device__ __forceinline__ void e2m1_pairs(uint32_t word, uint32_t* pairs) {
  constexpr uint32_t kSign = 0x8000 * kBoth;
  constexpr uint32_t kMagnitude = 0x1c0 * kBoth;
  pairs[0] = word & (kSign | kMagnitude);
  pairs[1] = masked_or<kSign>(word << 2, word << 3 & kMagnitude);
  pairs[2] = word << 6 & (kSign | kMagnitude);
  pairs[3] = masked_or<kSign>(word << 1, word >> 4 & kMagnitude);
}

template <WeightFormat kFormat>
__device__ __forceinline__ void from_e2m1(const std::byte* piece, int step, uint2 words,
                                          Fragments& out) {
  const int lane = threadIdx.x % kWarpSize;
  const int place = kFormat == WeightFormat::kNVFP4 ? 16 * step + lane / 2 : 8 * step + lane / 4;
  const uint32_t stored =
      __byte_perm(load<uint16_t>(piece + kPieceElementBytes + 2 * place), 0, 0x4140);
  const uint32_t scales =
      kFormat == WeightFormat::kNVFP4
          ? times(times(stored << 4, power_of_two(120)), power_of_two(kFP4ScaleExponent))
          : stored << 7;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    uint32_t pairs[4];
    e2m1_pairs(row == 0 ? words.x : words.y, pairs);
#pragma unroll
    for (int i = 0; i < 4; ++i) pair_of(out, row, i) = times(pairs[i], of_row(scales, row));
  }
}

template <bool kIntegers>
__device__ __forceinline__ void from_bytes(uint4 words, Fragments& out) {
  const uint32_t all[4] = {words.x, words.y, words.z, words.w};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t word = all[i / 2];
    uint32_t& pair = pair_of(out, i / 4, i % 4);
    if constexpr (kIntegers) {  // 128 plus the low bits, less 128 or 256.
      const uint32_t low = word >> i % 2 * 8;
      pair = minus(masked_or<0x7f * kBoth>(low, k128), masked_or<0x80 * kBoth>(low, k128));
    } else {
      const uint32_t high = i % 2 == 0 ? word << 8 : word;
      pair = times(masked_or<0x8000 * kBoth>(high, high >> 4 & 0x7f0 * kBoth), power_of_two(120));
    }
  }
}

template <WeightFormat kFormat, int kStrips, int kTiles, typename Inputs>
__device__ __forceinline__ void multiply(const PieceFormat& format, const std::byte* first,
                                         Inputs inputs, float (&sums)[kStrips][kTiles][4]) {
  constexpr int kStepsInRun = kFormat >= WeightFormat::kInt4 ? 2 : 1;
  constexpr int kUnrolled = kStrips * kTiles > 4 ? 1 : 4;
#pragma unroll kUnrolled
  for (int run = 0; run < 4; ++run) {
    uint4 words[kStrips];
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      words[s] = load<uint4>(first + s * format.bytes + 512 * run + threadIdx.x % kWarpSize * 16);
    }
#pragma unroll
    for (int within = 0; within < kStepsInRun; ++within) {
      const int step = kStepsInRun * run + within;
      Fragments weights[kStrips];
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
        const std::byte* piece = first + s * format.bytes;
        const uint2 two =
            within == 0 ? uint2{words[s].x, words[s].y} : uint2{words[s].z, words[s].w};
        if constexpr (kFormat == WeightFormat::kInt4) {
          Int4Group(format, piece, step >> format.group_shift).expand<true>(two, weights[s]);
        } else if constexpr (kStepsInRun == 2) {
          from_e2m1<kFormat>(piece, step, two, weights[s]);
        } else {
          from_bytes<kFormat == WeightFormat::kInt8Row>(words[s], weights[s]);
        }
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const uint4 x = inputs(step, tile);
#pragma unroll
        for (int s = 0; s < kStrips; ++s) mma_bf16(sums[s][tile], weights[s][0], x.x, x.y);
#pragma unroll
        for (int s = 0; s < kStrips; ++s) mma_bf16(sums[s][tile], weights[s][1], x.z, x.w);
      }
    }
  }
}

template <int kStrips, int kTiles, typename Inputs>
__device__ __forceinline__ void multiply_wide_groups(const PieceFormat& format,
                                                     const std::byte* first, Inputs inputs,
                                                     float (&sums)[kStrips][kTiles][4]) {
  constexpr int kSteps = 1 << kWideGroupShift;
  constexpr int kUnrolled = kStrips * kTiles > 4 ? 1 : 2;
#pragma unroll kUnrolled
  for (int group = 0; group < 2; ++group) {
    Fragments weights[kStrips][kSteps];
    uint32_t scales[kStrips];
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      const std::byte* piece = first + s * format.bytes;
      const Int4Group own(format, piece, group);
      scales[s] = own.scales;
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        const auto words =
            load<uint4>(piece + 512 * (2 * group + run) + threadIdx.x % kWarpSize * 16);
        own.expand<false>({words.x, words.y}, weights[s][2 * run]);
        own.expand<false>({words.z, words.w}, weights[s][2 * run + 1]);
      }
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      float unscaled[kStrips][4] = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint4 x = inputs(kSteps * group + step, tile);
#pragma unroll
        for (int s = 0; s < kStrips; ++s) mma_bf16(unscaled[s], weights[s][step][0], x.x, x.y);
#pragma unroll
        for (int s = 0; s < kStrips; ++s) mma_bf16(unscaled[s], weights[s][step][1], x.z, x.w);
      }
#pragma unroll
      for (int i = 0; i < 4 * kStrips; ++i) {
        const int s = i / 4;
        float& sum = sums[s][tile][i % 4];
        sum = fmaf(unscaled[s][i % 4], i % 4 < 2 ? bf16_low(scales[s]) : bf16_high(scales[s]), sum);
      }
    }
  }
}

}  // namespace expand

// Adds consecutive pieces in shared memory, each times kTiles tiles of eight rows. For lane 4g + t,
// inputs(step, tile) gives the eight columns from 8t on of the tile's row g. The lane's sums are
// those of stored row g with rows 2t and 2t + 1, and then those of stored row g + 8.
template <int kStrips, int kTiles, typename Inputs>
__device__ __forceinline__ void multiply_pieces(const PieceFormat& format, const std::byte* first,
                                                Inputs inputs, float (&sums)[kStrips][kTiles][4]) {
  using enum WeightFormat;
  if (format.group_shift == kWideGroupShift)
    return expand::multiply_wide_groups(format, first, inputs, sums);
  if (format.format == kInt4) return expand::multiply<kInt4>(format, first, inputs, sums);
  if (format.format == kNVFP4) return expand::multiply<kNVFP4>(format, first, inputs, sums);
  if (format.format == kMXFP4) return expand::multiply<kMXFP4>(format, first, inputs, sums);
  if (format.format == kInt8Row) return expand::multiply<kInt8Row>(format, first, inputs, sums);
  expand::multiply<kFP8Row>(format, first, inputs, sums);
}

}  // namespace plait::cuda
