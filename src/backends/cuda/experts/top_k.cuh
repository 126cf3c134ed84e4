// One warp routes one row, as ops/experts.h says.
#pragma once

#include "backends/cuda/matmul/product.h"
#include "backends/cuda/ptx/common.cuh"
#include "ops/experts.h"

namespace plait::cuda {

// Lane i holds slot i.
struct Choice {
  int expert;
  float weight;
};

// Orders as the logits do, with NaN lowest. Zero is left for experts that are taken or absent.
__device__ __forceinline__ uint32_t order_key(float logit) {
  const uint32_t bits = __float_as_uint(fmaxf(logit, -INFINITY) + 0.0F);
  return bits ^ (bits >> 31 != 0 ? 0xffffffffU : 0x80000000U);
}

__device__ __forceinline__ float logit_of(uint32_t key) {
  return __uint_as_float(key ^ (key >> 31 != 0 ? 0x80000000U : 0xffffffffU));
}

template <int kPerLane, bool kWeighs>
__device__ __forceinline__ Choice choose_among(const float* logits, const Routing& routing,
                                               int slots) {
  const int lane = threadIdx.x % kWarpSize;
  float values[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i)
    values[i] = __ldcg(logits + min(lane + i * kWarpSize, routing.experts - 1));
  const float gate = kWeighs && routing.shared ? __ldcg(logits + routing.experts) : 0;
  uint32_t keys[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i)
    keys[i] = lane + i * kWarpSize < routing.experts ? order_key(values[i]) : 0;

  Choice choice{routing.experts, 0};
  uint32_t chosen_key = 0;
  for (int slot = 0; slot < slots; ++slot) {
    uint32_t best = 0;
#pragma unroll
    for (const uint32_t key : keys) best = max(best, key);
    uint32_t expert = 0;
#pragma unroll
    for (int i = kPerLane - 1; i >= 0; --i)
      expert = keys[i] == best ? lane + i * kWarpSize : expert;
    const uint32_t winner = __reduce_max_sync(kAllLanes, best);
    expert = __reduce_min_sync(kAllLanes, best == winner ? expert : kMaxExperts);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys[i] = expert == lane + i * kWarpSize ? 0 : keys[i];
    if (lane == slot) {
      choice.expert = expert;
      chosen_key = winner;
    }
  }
  if constexpr (kWeighs) {
    const float top = logit_of(__shfl_sync(kAllLanes, chosen_key, 0));
    const float mass = lane < slots ? expf(logit_of(chosen_key) - top) : 0;
    float total = mass;
    if (!routing.renormalize) {
#pragma unroll
      for (const uint32_t key : keys) total += key != 0 ? expf(logit_of(key) - top) : 0;
    }
    total = lane_sum(total);
    choice.weight = lane < slots ? mass / total : routing.shared_share * sigmoid(gate);
  }
  return choice;
}

// All slots. The shared slot's expert is routing.experts.
__device__ __forceinline__ Choice choose_experts(const float* logits, const Routing& routing) {
  return routing.experts <= 8 * kWarpSize
             ? choose_among<8, true>(logits, routing, routing.top_k)
             : choose_among<kMaxExperts / kWarpSize, true>(logits, routing, routing.top_k);
}

// The expert with the largest key but `slot`, or -1 if ties are in the way. Less one of the keys,
// those below it wrap around to the top in their own order, so each round is a plain maximum.
template <int kPerLane>
__device__ __forceinline__ int find_untied(const float* logits, int experts, int slot) {
  const int lane = threadIdx.x % kWarpSize;
  uint32_t keys[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = lane + i * kWarpSize;
    const uint32_t key = order_key(__ldcg(logits + min(expert, experts - 1)));
    keys[i] = expert < experts ? key : 0;
  }
  uint32_t found = 0;
#pragma unroll 1
  for (int round = 0; round <= slot; ++round) {
    uint32_t best[2] = {};
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) best[i % 2] = max(best[i % 2], keys[i] - found);
    found += __reduce_max_sync(kAllLanes, max(best[0], best[1]));
  }
  int above = 0;
  uint32_t expert = kMaxExperts;
#pragma unroll
  for (int i = kPerLane - 1; i >= 0; --i) {
    above += keys[i] > found ? 1 : 0;
    expert = keys[i] == found ? lane + i * kWarpSize : expert;
  }
  expert = __reduce_min_sync(kAllLanes, expert);
  if (__reduce_add_sync(kAllLanes, above) != slot || expert >= experts) return -1;
  return expert;
}

// Sooner: only the expert of one routed slot, in every lane.
__device__ __forceinline__ int choose_expert(const float* logits, const Routing& routing,
                                             int slot) {
  const int expert = routing.experts <= 8 * kWarpSize
                         ? find_untied<8>(logits, routing.experts, slot)
                         : find_untied<kMaxExperts / kWarpSize>(logits, routing.experts, slot);
  if (expert >= 0) return expert;
  const Choice choice = choose_among<kMaxExperts / kWarpSize, false>(logits, routing, slot + 1);
  return __shfl_sync(kAllLanes, choice.expert, slot);
}

}  // namespace plait::cuda
