// What the Gated DeltaNet kernels share: their arguments, and the layout of a sequence's state.
//
// The conv window is [entries, channels], with position p at p % entries.
//
// A value head's unit holds Sᵀ as tensor cores accumulate it, which suits the recurrence too: warp
// w of 2 · value_dim threads has value columns 16w to 16w + 15, and a thread has two of them, for a
// quarter of the keys. A log follows. Generation stores the matrix only at multiples of the log's
// period, and in between records each position's update, to be applied again by the next step. The
// bits are those of writing every time, for little more than half of the memory traffic. Drafts
// only lengthen the log: the matrix never passes a position that is not settled.
//
// A 16-bit matrix is rounded wherever it might be stored, whether it is or not: after each chunk of
// a prompt, and at those multiples. The log stays FP32.
#pragma once

#include <cuda_fp16.h>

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
  int window_entries;  // A power of two.

  __device__ int window_entry(int position) const { return position & (window_entries - 1); }
  // Otherwise its rows would overwrite entries that other blocks have yet to read.
  __device__ bool window_has_room(const SeqInfo& seq) const {
    return seq.rows + kConvTaps - 1 <= window_entries;
  }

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

// S ← decay·S + k·uᵀ
template <int kKeyDim, int kValueDim>
struct alignas(16) Update {
  float k[kKeyDim];  // In the order of the thread's float4 reads: see key_place.
  float u[kValueDim];
  float decay;
};

// Two elements of a 16-bit S. F16 saturates, since an infinity would never leave the state.
__device__ __forceinline__ uint32_t narrow_state(float low, float high, bool f16) {
  if (!f16) return pack_bf16(low, high);
  uint32_t pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ float2 widen_state(uint32_t pair, bool f16) {
  if (!f16) return {bf16_low(pair), bf16_high(pair)};
  return __half22float2(reinterpret_cast<const __half2&>(pair));
}

__device__ __forceinline__ void round_state(float& low, float& high, bool f16) {
  const float2 rounded = widen_state(narrow_state(low, high, f16), f16);
  low = rounded.x;
  high = rounded.y;
}

// A thread in quad g and place t has S in parts: part n is keys 8n + 2t and the next, of column g,
// then of g + 8. A piece is one part, or with 16-bit elements two.
template <int kKeyDim, int kValueDim, bool kNarrow>
struct HeadState {
  static constexpr int kThreads = 2 * kValueDim;
  static constexpr int kPieces = kKeyDim / (kNarrow ? 16 : 8);
  using Piece = std::conditional_t<kNarrow, uint4, float4>;

  Piece matrix[kThreads / kWarpSize][kPieces][kWarpSize];
  Update<kKeyDim, kValueDim> log[kDeltaLogEntries];  // And one for each draft.

  __device__ Piece* own(int piece) {
    return &matrix[threadIdx.x / kWarpSize][piece][threadIdx.x % kWarpSize];
  }

  // Between a piece and its elements, from `s` on.
  __device__ static Piece pack(const float* s, [[maybe_unused]] bool f16) {
    if constexpr (kNarrow) {
      return {narrow_state(s[0], s[1], f16), narrow_state(s[2], s[3], f16),
              narrow_state(s[4], s[5], f16), narrow_state(s[6], s[7], f16)};
    } else {
      return {s[0], s[1], s[2], s[3]};
    }
  }
  __device__ static void unpack(Piece piece, [[maybe_unused]] bool f16, float* s) {
    if constexpr (kNarrow) {
      const uint32_t pairs[4] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = widen_state(pairs[i], f16);
        s[2 * i] = pair.x, s[2 * i + 1] = pair.y;
      }
    } else {
      s[0] = piece.x, s[1] = piece.y, s[2] = piece.z, s[3] = piece.w;
    }
  }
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

// The generating sequences, a row at a time. It writes the conv windows that have room.
void run_recurrence(Queue& queue, const Layer& layer, const StepShape& step);

// In the chunked form. Of the conv windows it writes only those of snapshots.
void run_prompts(Queue& queue, const Layer& layer, const Batch& batch);

}  // namespace plait::cuda::delta
