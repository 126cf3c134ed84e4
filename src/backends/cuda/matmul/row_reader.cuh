// A block's pass over a few BF16 rows, with or without an RMS norm.
//
// A warp takes a span of 256 elements at a time. Squares are summed within a lane, then across the
// warp, then over the spans in order, so the bits do not depend on the size of the block.
#pragma once

#include "backends/cuda/matmul/operands.h"
#include "backends/cuda/ptx/common.cuh"

namespace plait::cuda {

// Each warp keeps its first kHeld spans in registers, and reads any others twice.
template <int kWarps, int kHeld>
class RowReader {
 public:
  // Fetches the norm's weights, so it belongs before wait_for_previous().
  __device__ RowReader(const Rows& rows, int first_row, int count)
      : rows_(rows),
        data_(rows.data + first_row * rows.stride),
        spans_(rows.spans()),
        total_(count * spans_) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      places_[i] = place_of(i);
      if (normed()) weights_[i] = load_weights(places_[i]);
    }
  }

  // Calls sink(row, col, eight BF16 values) from whole warps; the last span is padded with zeros.
  // `sums` is shared memory for a float per span. All threads of the block must come here.
  template <typename Sink>
  __device__ void read(float* sums, Sink sink) const {
    uint4 held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i] = load(places_[i]);

    if (normed()) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (has(i)) sum_squares(held[i], sums + span_of(i));
      }
      for (int i = kHeld; has(i); ++i) sum_squares(load(place_of(i)), sums + span_of(i));
      __syncthreads();
    }

    const auto emit = [&](Place place, uint4 values, const Weights& weights) {
      if (normed()) values = normalize(values, weights, sums + place.row * spans_);
      sink(place.row, place.col, values);
    };
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (has(i)) emit(places_[i], held[i], weights_[i]);
    }
    for (int i = kHeld; has(i); ++i) {
      const Place place = place_of(i);
      emit(place, load(place), normed() ? load_weights(place) : Weights{});
    }
  }

 private:
  struct Place {
    int row;
    int col;
    bool inside;
  };
  struct Weights {
    float4 low;
    float4 high;
  };

  __device__ bool normed() const { return rows_.norm.weight != nullptr; }
  __device__ static int span_of(int i) { return threadIdx.x / kWarpSize + i * kWarps; }
  __device__ bool has(int i) const { return span_of(i) < total_; }

  __device__ Place place_of(int i) const {
    const int row = span_of(i) / spans_;
    const int col = (span_of(i) - row * spans_) * kSpanElements + threadIdx.x % kWarpSize * 8;
    return {row, col, has(i) && col < rows_.width};
  }

  __device__ uint4 load(Place place) const {
    const auto* from = reinterpret_cast<const uint4*>(data_ + place.row * rows_.stride + place.col);
    return place.inside ? __ldcg(from) : uint4{};
  }

  __device__ Weights load_weights(Place place) const {
    const auto* from = reinterpret_cast<const float4*>(rows_.norm.weight + place.col);
    return place.inside ? Weights{from[0], from[1]} : Weights{};
  }

  __device__ static void sum_squares(uint4 packed, float* to) {
    float values[8];
    unpack_bf16(packed, values);
    float sum = 0;
#pragma unroll
    for (const float value : values) sum = fmaf(value, value, sum);
    sum = lane_sum(sum);
    if (threadIdx.x % kWarpSize == 0) *to = sum;
  }

  __device__ uint4 normalize(uint4 packed, const Weights& w, const float* sums) const {
    float sum = 0;
#pragma unroll 4
    for (int span = 0; span < spans_; ++span) sum += sums[span];
    const float factor = rsqrtf(fmaf(sum, rows_.inverse_width, rows_.norm.epsilon));
    const float weights[8] = {w.low.x,  w.low.y,  w.low.z,  w.low.w,
                              w.high.x, w.high.y, w.high.z, w.high.w};
    float values[8];
    unpack_bf16(packed, values);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = values[i] * factor * weights[i];
    return pack_bf16(values);
  }

  const Rows& rows_;
  const uint16_t* data_;
  int spans_;
  int total_;
  Place places_[kHeld];
  Weights weights_[kHeld] = {};
};

}  // namespace plait::cuda
