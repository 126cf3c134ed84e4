// A block's pass over a few BF16 rows, with or without an RMS norm.
//
// A warp takes a span of 256 elements at a time. Squares are summed within a lane, then across the
// warp, then over the spans in order, so the bits do not depend on the size of the block.
#pragma once

#include "backends/cuda/matmul/operands.h"
#include "backends/cuda/ptx/common.cuh"

namespace plait::cuda {

// A warp has kHeld spans in registers at a time. If it has more, a norm makes it read them twice.
template <int kWarps, int kHeld, bool kMayNorm = true>
class RowReader {
 public:
  // Fetches the norm's weights, so it belongs before wait_for_previous().
  __device__ RowReader(const Rows& rows, int first_row, int count)
      : rows_(rows),
        data_(rows.data + first_row * rows.stride),
        spans_(rows.spans()),
        total_(count * spans_) {
    if (normed()) load_weights(0);
  }

  // Calls sink(row, col, eight BF16 values) from whole warps; the last span is padded with zeros.
  // `sums` is shared memory for a float per span. All threads of the block must come here.
  template <typename Sink>
  __device__ void read(float* sums, Sink sink) {
    load(0);
    if (normed()) {
      for_each_span([&](int index, int, uint4 values) { sum_squares(values, sums + index); }, false);
      if (has(kHeld)) load(0);
      __syncthreads();
    }
    for_each_span(
        [&](int index, int held, uint4 values) {
          const Place place = place_of(index);
          if (normed()) values = normalize(values, weights_[held], sums + place.row * spans_);
          sink(place.row, place.col, values);
        },
        normed());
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

  __device__ bool normed() const { return kMayNorm && rows_.norm.weight != nullptr; }
  // The warp's i-th span, among those of all rows.
  __device__ static int span_of(int i) { return threadIdx.x / kWarpSize + i * kWarps; }
  __device__ bool has(int i) const { return span_of(i) < total_; }

  __device__ Place place_of(int span) const {
    const int row = __umulhi(2 * span, rows_.span_inverse);
    const int col = (span - row * spans_) * kSpanElements + threadIdx.x % kWarpSize * 8;
    return {row, col, span < total_ && col < rows_.width};
  }

  __device__ void load(int first) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const Place place = place_of(span_of(first + i));
      const uint16_t* from = data_ + place.row * rows_.stride + place.col;
      values_[i] = place.inside ? __ldcg(reinterpret_cast<const uint4*>(from)) : uint4{};
    }
  }

  __device__ void load_weights(int first) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const Place place = place_of(span_of(first + i));
      const auto* from = reinterpret_cast<const float4*>(rows_.norm.weight + place.col);
      weights_[i] = place.inside ? Weights{from[0], from[1]} : Weights{};
    }
  }

  // The first spans have been loaded. The next ones are in flight while these are visited.
  template <typename Visit>
  __device__ void for_each_span(Visit visit, bool with_weights) {
#pragma unroll 1
    for (int first = 0;; first += kHeld) {
      uint4 values[kHeld];
#pragma unroll
      for (int i = 0; i < kHeld; ++i) values[i] = values_[i];
      const bool more = has(first + kHeld);
      if (more) load(first + kHeld);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (has(first + i)) visit(span_of(first + i), i, values[i]);
      }
      if (!more) return;
      if (with_weights) load_weights(first + kHeld);
    }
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
  uint4 values_[kHeld];
  Weights weights_[kHeld] = {};
};

}  // namespace plait::cuda
