// The order of tokens as integers, and the leaders that let a search skip most of a row.
#pragma once

#include <cmath>
#include <string>

#include "backends/cuda/ptx/common.cuh"
#include "backends/cuda/queue.h"
#include "base/portable.h"
#include "base/tensor.h"
#include "ops/sample.h"

namespace plait::cuda::sampling {

// A logit's bits above a token's inverted id: larger for tokens that come first, never equal for
// two tokens, and never zero.
using Key = unsigned long long;  // The type that atomics and shuffles take.

inline constexpr int kTokenBits = 23;
inline constexpr int kKeyBits = 32 + kTokenBits;
inline constexpr uint32_t kTokenMask = (1U << kTokenBits) - 1;

// Tokens are read in groups, four to a lane. A group's leader is the key of its first in order.
inline constexpr int kGroupTokens = 4 * kWarpSize;
inline constexpr int kMaxGroups = 8192;

__device__ __forceinline__ uint32_t ordered_bits(float logit) {
  const uint32_t bits = __float_as_uint(logit);
  return bits ^ (static_cast<uint32_t>(static_cast<int32_t>(bits) >> 31) | 0x80000000U);
}

__device__ __forceinline__ Key make_key(uint32_t bits, int token) {
  return Key{bits} << kTokenBits | (kTokenMask - token);
}

__device__ __forceinline__ Key key_of(float logit, int token) {
  return make_key(ordered_bits(logit), token);
}

__device__ __forceinline__ int token_of(Key key) { return kTokenMask - (key & kTokenMask); }

__device__ __forceinline__ float logit_of(Key key) {
  const auto bits = static_cast<uint32_t>(key >> kTokenBits);
  return __uint_as_float(bits >> 31 != 0 ? bits ^ 0x80000000U : ~bits);
}

// NaN becomes −∞, and −0 becomes the +0 that it ties with.
__device__ __forceinline__ float canonical(float logit) { return fmaxf(logit, -INFINITY) + 0.0F; }

// logit − best, which is 0 for the best even when that is infinite.
__device__ __forceinline__ float below_best(float logit, float best) {
  return logit == best ? 0.0F : logit - best;
}

__device__ __forceinline__ Key warp_max(Key key) {
  const auto high = static_cast<uint32_t>(key >> 32);
  const uint32_t best = __reduce_max_sync(kAllLanes, high);
  return Key{best} << 32 |
         __reduce_max_sync(kAllLanes, high == best ? static_cast<uint32_t>(key) : 0);
}

// A lane's four tokens of a group. Those past the vocabulary have logit −∞, so they come last.
struct Four {
  float logits[4];
  int first_token;

  // The group's leader, in every lane.
  __device__ Key leader() const {
    const float best = canonical(fmaxf(fmaxf(logits[0], logits[1]), fmaxf(logits[2], logits[3])));
    int place = 0;
#pragma unroll
    for (int i = 3; i >= 0; --i) place = fmaxf(logits[i], -INFINITY) == best ? i : place;
    return warp_max(key_of(best, first_token + place));
  }

  // Of the whole group, in every lane.
  __device__ bool sound() const {
    return __all_sync(kAllLanes, is_sound(logits[0]) && is_sound(logits[1]) &&
                                     is_sound(logits[2]) && is_sound(logits[3])) != 0;
  }
};

// One row of logits, and its leaders.
struct Row {
  const float* logits;
  Key* leaders;
  bool* sound;  // By group.
  int vocabulary;
  int groups;

  __device__ Four load(int group) const {
    const int first = group * kGroupTokens + 4 * (threadIdx.x % kWarpSize);
    if (first + 4 <= vocabulary && reinterpret_cast<uintptr_t>(logits) % 16 == 0) {
      const float4 x = *reinterpret_cast<const float4*>(logits + first);
      return {{x.x, x.y, x.z, x.w}, first};
    }
    Four four{{}, first};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      four.logits[i] = first + i < vocabulary ? logits[first + i] : -INFINITY;
    }
    return four;
  }
};

struct Rows {
  Row first;
  int64_t stride;

  __device__ Row operator[](int row) const {
    return {first.logits + row * stride, first.leaders + int64_t{row} * first.groups,
            first.sound + int64_t{row} * first.groups, first.vocabulary, first.groups};
  }
};

// Takes room for the leaders. Throws ConfigError if the vocabulary is too large.
inline Rows take_rows(Scratch::Scope& scratch, const Tensor& logits) {
  PLAIT_CHECK(logits.dtype == DType::kF32 && logits.cols > 0);
  const int groups = ceil_div(logits.cols, kGroupTokens);
  if (groups > kMaxGroups) {
    throw ConfigError("The CUDA back end samples from at most " +
                      std::to_string(kMaxGroups * kGroupTokens) + " tokens, but this model has " +
                      std::to_string(logits.cols) + ". Run it with --device cpu.");
  }
  Key* leaders = scratch.take_array<Key>(size_t{1} * logits.rows * groups);
  bool* sound = scratch.take_array<bool>(size_t{1} * logits.rows * groups);
  return {{logits.row<float>(), leaders, sound, logits.cols, groups}, logits.stride};
}

// Queues a kernel that fills in the leaders of the first `count` rows.
void find_leaders(Queue& queue, const Rows& rows, int count);

}  // namespace plait::cuda::sampling
