// From one FP32 sum to one stored output.
#pragma once

#include "backends/cuda/matmul/operands.h"
#include "backends/cuda/ptx/common.cuh"

namespace plait::cuda {

// What is added to a sum. It can be fetched long before the sum is known.
struct Addends {
  float bias = 0;
  uint16_t old = 0;
};

__device__ __forceinline__ Addends load_addends(const Output& out, int row, int col) {
  Addends addends;
  if (out.bias != nullptr) addends.bias = out.bias[col];
  if (out.accumulate)
    addends.old = __ldcg(static_cast<uint16_t*>(out.data) + row * out.stride + col);
  return addends;
}

__device__ __forceinline__ float with_addends(const Output& out, float sum, Addends addends) {
  if (out.bias != nullptr) sum += addends.bias;
  if (out.accumulate) sum += bf16_low(addends.old);
  return sum;
}

__device__ __forceinline__ void store_output(const Output& out, int row, int col, float sum,
                                             Addends addends) {
  sum = with_addends(out, sum, addends);
  if (out.f32) {
    static_cast<float*>(out.data)[row * out.stride + col] = sum;
  } else {
    static_cast<uint16_t*>(out.data)[row * out.stride + col] = to_bf16(sum);
  }
}

// Those of four neighbouring outputs that exist.
[[maybe_unused]] static __device__ __noinline__ void store_unaligned(const Output& out, int row,
                                                                     int col, float4 sums) {
  const float values[4] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (col + i < out.cols)
      store_output(out, row, col + i, values[i], load_addends(out, row, col + i));
  }
}

}  // namespace plait::cuda
