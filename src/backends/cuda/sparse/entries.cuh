// Window entries, records and index keys, as a warp makes them.
//
// Codes are in the words of microscaled/codes.cuh. A page of index keys has all their codes and
// then all their scales, so that codes start on 16 bytes. Other entries are whole, codes first.
#pragma once

#include "backends/cuda/microscaled/codes.cuh"
#include "backends/cuda/ptx/vectors.cuh"
#include "backends/cuda/queue.h"
#include "ops/records.h"

namespace plait::cuda::sparse {

// An op's arguments, with the batch that they point to.
template <typename Args>
struct WithBatch {
  Args args;
  Batch batch;
};

struct EntryPlace {
  std::byte* codes;
  std::byte* scales;

  __device__ static EntryPlace whole(const EntryFormat& format, std::byte* entry) {
    return {entry, entry + format.code_bytes()};
  }
  __device__ static EntryPlace of_key(const PagedEntries& keys, const SlotTables& slots, int slot,
                                      int entry) {
    std::byte* page = keys.page(slots, slot, entry);
    const int index = entry & (keys.per_page() - 1);
    const int bytes = keys.format.packed() ? kIndexWidth / 2 : 2 * kIndexWidth;
    return {page + index * bytes,
            page + keys.per_page() * bytes + index * (kIndexWidth / kMicroGroup)};
  }
};

// The rotation of one position. Lane i has that of pair i.
class Turn {
 public:
  __device__ Turn(const float* frequencies, int position) {
    constexpr double kInversePi = 0.31830988618379067;
    const double halves = kInversePi * (static_cast<float>(position) * frequencies[lane_id()]);
    sincospif(static_cast<float>(halves - 2 * rint(halves / 2)), &sin_, &cos_);
  }

  // By all lanes, each with a vector's values from `col` on. `sign` −1 turns back.
  template <int kWidth, int kCount>
  __device__ __forceinline__ void apply(float (&values)[kCount], int col, float sign = 1) const {
    const int first_pair = (col - kWidth) / 2 + kTurnedPairs;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float cos = __shfl_sync(kAllLanes, cos_, first_pair + i / 2);
      const float sin = sign * __shfl_sync(kAllLanes, sin_, first_pair + i / 2);
      if (first_pair < 0) continue;
      const float u = values[i];
      values[i] = u * cos - values[i + 1] * sin;
      values[i + 1] = u * sin + values[i + 1] * cos;
    }
  }

 private:
  float cos_;
  float sin_;
};

// A vector, of which each lane has consecutive values.
template <int kWidth>
struct WarpVector {
  static constexpr int kEach = kWidth / kWarpSize;

  float values[kEach];

  __device__ static int col() { return kEach * lane_id(); }

  __device__ static WarpVector weights_of(const Norm& norm) {
    WarpVector weights{};
    if (norm.weight != nullptr) load_values(norm.weight + col(), weights.values);
    return weights;
  }

  __device__ __forceinline__ void normalize(const Norm& norm, const WarpVector& weights) {
    if (norm.weight == nullptr) return;
    const float factor = inverse_rms(lane_sum(sum_of_squares(values)), kWidth, norm.epsilon);
#pragma unroll
    for (int i = 0; i < kEach; ++i) values[i] = values[i] * factor * weights.values[i];
  }

  __device__ __forceinline__ void turn(const Turn& by) { by.apply<kWidth>(values, col()); }

  // Of the first `count` values from `first` on, which have been divided by their scale.
  __device__ __forceinline__ uint32_t e2m1_codes(int first, int count) const {
    uint32_t codes = 0;
#pragma unroll
    for (int i = 0; i < count; ++i) codes |= e2m1_code(values[first + i]) << 4 * i;
    return codes;
  }

  // Divides the values by their group's scale, and returns its code.
  __device__ __forceinline__ uint32_t scale_down(Rounding rounding) {
    const uint32_t code = scale_code(rounding, group_range<kMicroGroup>(values));
#pragma unroll
    for (float& value : values) value *= inverse_of_e8m0(code);
    return code;
  }

  // It uses the values up.
  __device__ __forceinline__ void store(Rounding rounding, EntryPlace to) {
    auto* words = reinterpret_cast<uint32_t*>(to.codes);
    if (rounding == Rounding::kNone)
      return store_values(reinterpret_cast<uint16_t*>(to.codes) + col(), values);
    uint32_t scale = 0;
    int group = kMicroGroup;
    if constexpr (kWidth == kIndexWidth) {
      scale = scale_down(Rounding::kF4);
      const uint32_t own = e2m1_codes(0, kEach);
      const uint32_t word = spread_e2m1(own | __shfl_down_sync(kAllLanes, own, 1) << 16);
      if (lane_id() % 2 == 0) words[lane_id() / 2] = word;
    } else if (rounding == Rounding::kF8) {
      scale = scale_down(Rounding::kF8);
#pragma unroll
      for (int i = 0; i < kEach; i += 4) {
        words[(col() + i) / 4] = mx::spread_e4m3(to_e4m3(values[i], values[i + 1]) |
                                                 to_e4m3(values[i + 2], values[i + 3]) << 16);
      }
    } else {
      group = kEach;
      scale = to_e4m3(fmaxf(group_range<kEach>(values), kLeastN4Range) / kE2M1Max, 0);
#pragma unroll
      for (float& value : values) value /= from_e4m3(scale).x;
#pragma unroll
      for (int i = 0; i < kEach; i += 8) words[(col() + i) / 8] = spread_e2m1(e2m1_codes(i, 8));
    }
    if (col() % group == 0) to.scales[col() / group] = static_cast<std::byte>(scale);
  }
};

inline constexpr int kRowWarps = 4;

// For kernels with a warp for each of `count` things.
inline Launch by_warp(int count) {
  return {.grid = dim3(ceil_div(count, kRowWarps)), .threads = kRowWarps * kWarpSize};
}
__device__ __forceinline__ int own_index() {
  return static_cast<int>(blockIdx.x) * kRowWarps + warp_id();
}

}  // namespace plait::cuda::sparse
