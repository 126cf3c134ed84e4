// The softmax of sparse_attention. A head's weights are 2^(score − peak), and add up to `total`.
#pragma once

#include "backends/cuda/sparse/keys.cuh"

namespace plait::cuda::sparse {

inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kScoreScale = kLog2E / 22.627416997969522F;  // √kLatentWidth
inline constexpr float kNoPeak = -1e30F;

__device__ __forceinline__ float two_to_the(float power) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
  return result;
}

// What the head's results are multiplied by.
__device__ __forceinline__ float share_beside_sink(const SparseAttentionArgs& args, float peak,
                                                   float total, float sink) {
  const float factor = key_factor(args.ring.format.packed());
  return total > 0 ? __fdividef(factor, total + two_to_the(fminf(sink * kLog2E - peak, 120))) : 0;
}

__device__ __forceinline__ void note_mass(const SparseAttentionArgs& args, int row, int head,
                                          float peak, float total) {
  if (args.log_masses.cols == 0) return;
  const float sink = args.sinks[head] * kLog2E;
  const float top = fmaxf(peak, sink);
  *element_of<float>(args.log_masses, row, head) =
      (top + log2f(total * exp2f(peak - top) + exp2f(sink - top))) / kLog2E;
}

}  // namespace plait::cuda::sparse
