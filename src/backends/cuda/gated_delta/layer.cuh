// What the Gated DeltaNet kernels share: their arguments, and the layout of a sequence's state.
//
// The conv window is [kConvTaps, channels], with position p at p % kConvTaps.
//
// A value head's unit holds Sᵀ as tensor cores accumulate it, which suits the recurrence too: warp
// w of 2 · value_dim threads has value columns 16w to 16w + 15, and a thread has two of them, for a
// quarter of the keys. A log follows. Generation stores the matrix only at multiples of the log's
// period, and in between records each position's update, to be applied again by the next step. The
// bits are those of writing every time, for little more than half of the memory traffic.
#pragma once

#include <type_traits>

#include "backends/cuda/ptx/common.cuh"
#include "backends/cuda/queue.h"
#include "ops/gated_delta.h"

namespace plait::cuda::delta {

inline constexpr int kLogPeriod = kDeltaLogEntries + 1;  // A power of two.
inline constexpr float kKeyEpsilon = 1e-6F;

// A BF16 matrix.
struct Rows {
  uint16_t* data;
  int64_t stride;

  __device__ uint16_t* operator[](int row) const { return data + row * stride; }
};

struct Layer {
  GatedDeltaShape shape;
  Rows qkv, z, b, a, out;
  const float4* conv_weight;
  const float* a_log;
  const float* dt_bias;
  Norm norm;
  const SeqInfo* seqs;
  SlotTables slots;
  FixedState conv_window;
  FixedState matrices;
  int heads_per_key;

  __device__ Rows window(int slot) const {
    return {reinterpret_cast<uint16_t*>(slots.unit(conv_window, slot, 0)), shape.channels()};
  }

  // First channels.
  __device__ int q_channel(int key_head) const { return key_head * shape.key_dim; }
  __device__ int k_channel(int key_head) const { return q_channel(shape.key_heads + key_head); }
  __device__ int v_channel(int head) const {
    return k_channel(shape.key_heads) + head * shape.value_dim;
  }
};

__device__ __forceinline__ int window_entry(int position) { return position & (kConvTaps - 1); }

// S ← decay·S + k·uᵀ
template <int kKeyDim, int kValueDim>
struct alignas(16) Update {
  float k[kKeyDim];  // In the order of the thread's float4 reads: see key_place.
  float u[kValueDim];
  float decay;
};

template <int kKeyDim, int kValueDim>
struct HeadState {
  static constexpr int kThreads = 2 * kValueDim;

  // For a thread in quad g and place t: keys 8n + 2t and the next, of column g, then of g + 8.
  float4 matrix[kThreads / kWarpSize][kKeyDim / 8][kWarpSize];
  Update<kKeyDim, kValueDim> log[kDeltaLogEntries];
};

// The next three skip the handling of subnormal numbers, which costs as much as the rest.
__device__ __forceinline__ float quick_exp(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * 1.44269504F));
  return result;
}

__device__ __forceinline__ float quick_rsqrt(float x) {
  float result;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ float quick_silu(float x) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1.0F + quick_exp(-x)));
  return x * inverse;
}

// Step 1 of the contract, before rounding. x3 is the newest input.
__device__ __forceinline__ float conv_silu(float4 taps, float x0, float x1, float x2, float x3) {
  return quick_silu(fmaf(taps.w, x3, fmaf(taps.z, x2, fmaf(taps.y, x1, taps.x * x0))));
}

// Step 3 of the contract, for one value head.
class Gate {
 public:
  __device__ Gate(const Layer& layer, int head)
      : rate_(-expf(layer.a_log[head])), bias_(layer.dt_bias[head]) {}

  __device__ static float beta(uint16_t b) { return sigmoid(bf16_low(b)); }

  __device__ float log_decay(uint16_t a) const {
    const float x = bf16_low(a) + bias_;
    return rate_ * (x > 20.0F ? x : log1pf(expf(x)));
  }

 private:
  float rate_;
  float bias_;
};

// Calls body(key_dim, value_dim) with each as a std::integral_constant.
template <typename Body>
void with_dims(const GatedDeltaShape& shape, const Body& body) {
  const auto with_key = [&](auto key_dim) {
    if (shape.value_dim == 64) return body(key_dim, std::integral_constant<int, 64>{});
    return body(key_dim, std::integral_constant<int, 128>{});
  };
  if (shape.key_dim == 64) return with_key(std::integral_constant<int, 64>{});
  return with_key(std::integral_constant<int, 128>{});
}

// The first `seqs` sequences, a row at a time. Of the conv windows it writes only those of one-row
// sequences: more rows would overwrite entries that other blocks have yet to read.
void run_recurrence(Queue& queue, const Layer& layer, int seqs);

// In the chunked form. Of the conv windows it writes only those of snapshots.
void run_prompts(Queue& queue, const Layer& layer, const Batch& batch);

}  // namespace plait::cuda::delta
