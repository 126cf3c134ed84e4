// The activation rule of ops/linear.h.
#pragma once

#include <cuda_fp8.h>

#include "backends/cuda/ptx/common.cuh"
#include "backends/cuda/weights/packed.h"
#include "ops/linear.h"

namespace plait::cuda {

// E4M3(values · factor)
__device__ __forceinline__ uint2 pack_e4m3(const float (&values)[8], float factor) {
  uint32_t pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pairs[i] = __nv_cvt_float2_to_fp8x2({values[2 * i] * factor, values[2 * i + 1] * factor},
                                        __NV_SATFINITE, __NV_E4M3);
  }
  return {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
}

// clamp(round(values · factor) + zero)
__device__ __forceinline__ uint2 pack_int8(const float (&values)[8], float factor, int zero) {
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 6; i >= 0; i -= 2) {
    // Adding 1.5 · 2²³ rounds, and leaves the integer in the low bits. Far above that range the
    // bits still grow, and so saturate.
    constexpr float kShift = 0x1.8p23F;
    const auto round = [&](float value) {
      return __float_as_int(fmaxf(value * factor, -512) + kShift) + (zero - __float_as_int(kShift));
    };
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;"
        : "+r"(words[i / 4])
        : "r"(round(values[i + 1])), "r"(round(values[i])));
  }
  return {words[0], words[1]};
}

__device__ __forceinline__ float largest_magnitude(const float (&values)[8], float largest = 0) {
#pragma unroll
  for (const float value : values) largest = fmaxf(largest, fabsf(value));
  return largest;
}

// The next two round as divisions do. Their arguments are far from the ends of the range, so one
// correction step is enough, and no branch holds up a kernel whose latency counts.
template <int kTop = static_cast<int>(kE4M3Max)>
__device__ __forceinline__ float activation_scale(float largest) {
  const float range = fmaxf(largest, kMinActivationRange);
  const float guess = range * (1.0F / kTop);
  return fmaf(fmaf(-kTop, guess, range), 1.0F / kTop, guess);
}

__device__ __forceinline__ float inverse_scale(float scale) {
  float guess;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(scale));
  return fmaf(fmaf(-scale, guess, 1), guess, guess);
}

struct Quantized {
  uint2 bytes;
  float scale;
};

// For a whole warp, each half of which holds one group of 128.
__device__ __forceinline__ Quantized quantize_groups(uint4 bf16) {
  float values[8];
  unpack_bf16(bf16, values);
  const uint32_t own = __float_as_uint(largest_magnitude(values));
  const bool upper = threadIdx.x % kWarpSize >= kWarpSize / 2;
  const uint32_t of_lower = __reduce_max_sync(kAllLanes, upper ? 0 : own);
  const uint32_t of_upper = __reduce_max_sync(kAllLanes, upper ? own : 0);
  const float scale = activation_scale(__uint_as_float(upper ? of_upper : of_lower));
  return {pack_e4m3(values, inverse_scale(scale)), scale};
}

// `largest` is the whole row's greatest magnitude.
__device__ __forceinline__ Quantized quantize_by_row(uint4 bf16, float largest,
                                                     const Coding& coding) {
  float values[8];
  unpack_bf16(bf16, values);
  const bool integers = coding.type == Operand::kInt8;
  const float scale = coding.scale != 0 ? coding.scale
                      : integers        ? activation_scale<127>(largest)
                                        : activation_scale(largest);
  const float factor = inverse_scale(scale);
  return {integers ? pack_int8(values, factor, coding.zero) : pack_e4m3(values, factor), scale};
}

}  // namespace plait::cuda
