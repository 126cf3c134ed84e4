// Rows of tensors, and the roundings of ops/rounding.h, for lanes that hold consecutive values.
#pragma once

#include <cuda_fp8.h>

#include "backends/cuda/ptx/common.cuh"
#include "base/tensor.h"
#include "ops/rounding.h"

namespace plait::cuda {

template <typename T>
__device__ __forceinline__ T* element_of(const Tensor& tensor, int row, int col = 0) {
  return static_cast<T*>(tensor.data) + row * tensor.stride + col;
}

// Eight BF16 values.
__device__ __forceinline__ uint4& piece_of(const Tensor& tensor, int row, int col) {
  return *reinterpret_cast<uint4*>(element_of<uint16_t>(tensor, row, col));
}

// kCount is a multiple of 4, and so is the place.
template <int kCount>
__device__ __forceinline__ void load_values(const float* from, float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const float4 four = *reinterpret_cast<const float4*>(from + i);
    values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
  }
}

template <int kCount>
__device__ __forceinline__ void load_values(const uint16_t* from, float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const uint2 four = *reinterpret_cast<const uint2*>(from + i);
    values[i] = bf16_low(four.x), values[i + 1] = bf16_high(four.x);
    values[i + 2] = bf16_low(four.y), values[i + 3] = bf16_high(four.y);
  }
}

template <int kCount>
__device__ __forceinline__ void store_values(float* to, const float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    *reinterpret_cast<float4*>(to + i) = {values[i], values[i + 1], values[i + 2], values[i + 3]};
  }
}

template <int kCount>
__device__ __forceinline__ void store_values(uint16_t* to, const float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    *reinterpret_cast<uint2*>(to + i) = {pack_bf16(values[i], values[i + 1]),
                                         pack_bf16(values[i + 2], values[i + 3])};
  }
}

template <int kCount>
__device__ __forceinline__ float sum_of_squares(const float (&values)[kCount], float sum = 0) {
#pragma unroll
  for (const float value : values) sum = fmaf(value, value, sum);
  return sum;
}

__device__ __forceinline__ float inverse_rms(float squares, int count, float epsilon) {
  return 1 / sqrtf(squares / static_cast<float>(count) + epsilon);
}

// Every thread of the block gets the same bits. `sums` has a float for each warp, and no other use.
__device__ __forceinline__ float block_sum(float value, float* sums) {
  value = lane_sum(value);
  if (lane_id() == 0) sums[warp_id()] = value;
  __syncthreads();
  return lane_sum(threadIdx.x % kWarpSize < blockDim.x / kWarpSize ? sums[lane_id()] : 0);
}

// Over the lanes that share a group of kGroup values.
template <int kGroup, int kCount>
__device__ __forceinline__ float group_range(const float (&values)[kCount]) {
  float largest = 0;
#pragma unroll
  for (const float value : values) largest = fmaxf(largest, fabsf(value));
  return lane_max<kGroup / kCount>(largest);
}

__device__ __forceinline__ float from_e8m0(uint32_t code) { return __uint_as_float(code << 23); }
__device__ __forceinline__ float inverse_of_e8m0(uint32_t code) { return from_e8m0(254 - code); }

// Two bytes.
__device__ __forceinline__ uint32_t to_e4m3(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}
__device__ __forceinline__ float2 from_e4m3(uint32_t pair) {
  return __half22float2(__nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(pair), __NV_E4M3));
}

// Eight BF16 values to Rounding::kF8, if `rounds`. `range` is the largest magnitude in their group.
// Adding 24 times a value's power of two, or that of the least normal code, leaves it four bits.
// That overflows from 2¹²³ on.
__device__ __forceinline__ uint4 round_to_f8(uint4 piece, float range, bool rounds = true) {
  constexpr uint32_t kBoth = 0x10001;
  constexpr uint32_t k24 = 0x41c0 * kBoth;
  const uint32_t least = (scale_code(Rounding::kF8, range) - 6) * (kBoth << 7);
  const auto round = [&](uint32_t pair) {
    asm("{.reg .b32 power, sum;"
        "and.b32 power, %0, 0x7f807f80;"
        "max.bf16x2 power, power, %1;"
        "fma.rn.bf16x2 sum, power, %2, %0;"
        "fma.rn.bf16x2 sum, power, %3, sum;"
        "lop3.b32 %0, %0, 0x80008000, sum, 0xea;}"
        : "+r"(pair)
        : "r"(least), "r"(rounds ? k24 : 0), "r"(rounds ? k24 | 0x8000 * kBoth : 0));
    return pair;
  };
  return {round(piece.x), round(piece.y), round(piece.z), round(piece.w)};
}

// To BF16, and then to Rounding::kF8 if `rounds`, which is the same for the whole warp.
__device__ __forceinline__ uint4 round_piece(const float (&values)[8], bool rounds) {
  const uint4 piece = pack_bf16(values);
  return rounds ? round_to_f8(piece, round_bf16(group_range<kMicroGroup>(values))) : piece;
}

// Unsigned numbers in the order of the floats. NaN is −∞, and there is one zero.
__device__ __forceinline__ uint32_t rank_of(float value) {
  const uint32_t bits = __float_as_uint(fmaxf(value, -INFINITY) + 0.0F);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
}

// The sum of `value` over the block's earlier threads. `sums` has an int for each warp.
__device__ __forceinline__ int block_sum_before(int value, int* sums) {
  const int through = lane_prefix_sum(value);
  __syncthreads();
  if (lane_id() == kWarpSize - 1) sums[warp_id()] = through;
  __syncthreads();
  return __reduce_add_sync(kAllLanes, lane_id() < warp_id() ? sums[lane_id()] : 0) + through -
         value;
}

}  // namespace plait::cuda
