// The activation rule of ops/linear.h.
#pragma once

#include <cuda_fp8.h>

#include "backends/cuda/ptx/common.cuh"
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

__device__ __forceinline__ float largest_magnitude(const float (&values)[8], float largest = 0) {
#pragma unroll
  for (const float value : values) largest = fmaxf(largest, fabsf(value));
  return largest;
}

__device__ __forceinline__ float activation_scale(float largest) {
  return fmaxf(largest, kMinActivationRange) / kE4M3Max;
}

struct Quantized {
  uint2 bytes;
  float scale;
};

// For a whole warp, each half of which holds one group of 128.
__device__ __forceinline__ Quantized quantize_groups(uint4 bf16) {
  float values[8];
  unpack_bf16(bf16, values);
  const float scale = activation_scale(lane_max<16>(largest_magnitude(values)));
  return {pack_e4m3(values, 1.0F / scale), scale};
}

}  // namespace plait::cuda
