// What happens to one head of one row: its norm and rotation on the way in, its gate on the way
// out.
#pragma once

#include <numbers>

#include "backends/cuda/attention/page.cuh"

namespace plait::cuda::attn {

__device__ __forceinline__ float exp2_fast(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float reciprocal_fast(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Half the instructions of sigmoid(), which takes care over subnormal numbers.
__device__ __forceinline__ float sigmoid_fast(float x) {
  return reciprocal_fast(1 + exp2_fast(x * -std::numbers::log2e_v<float>));
}

__device__ __forceinline__ float minus_infinity() { return __uint_as_float(0xff800000U); }

// A query head's place in q. Its gate follows it.
template <int kDim>
__device__ __forceinline__ const uint16_t* query_head(const Params& p, int row, int head) {
  return p.q[row] + head * (p.gated ? 2 * kDim : kDim);
}

// Two adjacent outputs, given their gates as a BF16 pair.
__device__ __forceinline__ uint32_t finish_pair(float low, float high, float inverse_sum,
                                                bool gated, uint32_t gates) {
  low *= inverse_sum;
  high *= inverse_sum;
  if (gated) {
    low *= sigmoid_fast(bf16_low(gates));
    high *= sigmoid_fast(bf16_high(gates));
  }
  return pack_bf16(low, high);
}

// Outputs need not be aligned.
__device__ __forceinline__ void store_pair(uint16_t* to, uint32_t pair) {
  to[0] = static_cast<uint16_t>(pair);
  to[1] = static_cast<uint16_t>(pair >> 16);
}

// One lane's share of a head of q or k, among kDim / 8 adjacent lanes: four dimensions from `low_`
// on, and the four from `high_` on that they rotate with. The dimensions that do not rotate are
// paired up too, and turned by no angle.
template <int kDim>
class HeadLane {
 public:
  static constexpr int kLanes = kDim / (2 * kPairsPerLane);

  struct Weights {
    float values[2 * kPairsPerLane];
    float epsilon;
    bool present;
  };

  struct Rotation {
    float cos[kPairsPerLane];
    float sin[kPairsPerLane];
  };

  __device__ HeadLane(const Rope& rope, int lane) {
    const int pair = lane % kLanes * kPairsPerLane;
    const bool rotates = pair < rope.pairs;
    low_ = rotates ? pair : pair + rope.pairs;
    high_ = rotates ? pair + rope.pairs : pair + kDim / 2;
    magnitude_ = rotates ? rope.magnitude : 1.0F;
#pragma unroll
    for (int i = 0; i < kPairsPerLane; ++i) {
      frequencies_[i] = rotates ? rope.frequencies[pair + i] : 0.0F;
    }
  }

  __device__ int low() const { return low_; }
  __device__ int high() const { return high_; }

  __device__ Weights weights(const Norm& norm) const {
    Weights weights{.epsilon = norm.epsilon, .present = norm.weight != nullptr};
#pragma unroll
    for (int i = 0; i < kPairsPerLane; ++i) {
      weights.values[i] = weights.present ? norm.weight[low_ + i] : 1.0F;
      weights.values[kPairsPerLane + i] = weights.present ? norm.weight[high_ + i] : 1.0F;
    }
    return weights;
  }

  __device__ Rotation rotation(int position) const {
    // The hardware's sine is accurate only near zero, so whole turns come off first, with 2π in
    // two parts.
    constexpr float kTurnHigh = 6.2831854820251465F;
    constexpr float kTurnLow = -1.7484555e-7F;
    Rotation rotation;
#pragma unroll
    for (int i = 0; i < kPairsPerLane; ++i) {
      const float angle = static_cast<float>(position) * frequencies_[i];
      const float turns = rintf(angle * (1 / kTurnHigh));
      const float rest = fmaf(-turns, kTurnLow, fmaf(-turns, kTurnHigh, angle));
      rotation.cos[i] = __cosf(rest) * magnitude_;
      rotation.sin[i] = __sinf(rest) * magnitude_;
    }
    return rotation;
  }

  __device__ uint4 load(const uint16_t* head) const {
    const uint2 low = *reinterpret_cast<const uint2*>(head + low_);
    const uint2 high = *reinterpret_cast<const uint2*>(head + high_);
    return {low.x, low.y, high.x, high.y};
  }

  // The whole warp must call it. It has no branch, so the shuffles of several heads overlap.
  __device__ static float inverse_norm(uint4 loaded, const Weights& weights) {
    float x[8];
    unpack_bf16(loaded, x);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) squares = fmaf(x[i], x[i], squares);
    const float mean = fmaf(lane_sum<kLanes>(squares), 1.0F / kDim, weights.epsilon);
    return weights.present ? rsqrtf(mean) : 1.0F;
  }

  __device__ static uint4 prepare(uint4 loaded, const Weights& weights, const Rotation& rotation) {
    return prepare(loaded, inverse_norm(loaded, weights), weights, rotation);
  }

  __device__ static uint4 prepare(uint4 loaded, float inverse_norm, const Weights& weights,
                                  const Rotation& rotation) {
    float x[8];
    unpack_bf16(loaded, x);
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = x[i] * inverse_norm * weights.values[i];
#pragma unroll
    for (int i = 0; i < kPairsPerLane; ++i) {
      const float low = x[i];
      const float high = x[kPairsPerLane + i];
      x[i] = fmaf(low, rotation.cos[i], -high * rotation.sin[i]);
      x[kPairsPerLane + i] = fmaf(high, rotation.cos[i], low * rotation.sin[i]);
    }
    return pack_bf16(x);
  }

  // Into a tile in shared or global memory.
  __device__ void store(std::byte* tile, int row, uint4 prepared) const {
    const auto at = [&](int dim) {
      return reinterpret_cast<uint2*>(tile + Tile<kDim>::offset(row, dim / kPieceDims) +
                                      dim % kPieceDims * 2);
    };
    *at(low_) = {prepared.x, prepared.y};
    *at(high_) = {prepared.z, prepared.w};
  }

 private:
  int low_;
  int high_;
  float magnitude_;
  float frequencies_[kPairsPerLane];
};

}  // namespace plait::cuda::attn
