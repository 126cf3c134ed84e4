// A block's pass over a few BF16 rows, with or without an RMS norm.
//
// A warp takes a span of 256 elements at a time. Squares are summed within a lane, then across the
// warp, then over the spans in order, so the bits do not depend on the size of the block.
#pragma once

#include "backends/cuda/matmul/operands.h"
#include "backends/cuda/matmul/quantize.cuh"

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
    sum_all_squares(sums);
    finish_spans(sums, !normed() || has(kHeld), normed(),
                 [&](int, Place place, uint4 values) { sink(place.row, place.col, values); });
  }

  // The same, but the sink also gets the row's greatest magnitude, and `sums` has two floats a
  // span.
  template <typename Sink>
  __device__ void read_with_ranges(float* sums, Sink sink) {
    const int lane = threadIdx.x % kWarpSize;
    auto* ranges = reinterpret_cast<uint32_t*>(sums + total_);
    const bool rereads = has(kHeld);
    sum_all_squares(sums);
    finish_spans(sums, !normed() || rereads, normed(), [&](int held, Place place, uint4 packed) {
      float values[8];
      unpack_bf16(values_[held] = packed, values);
      const uint32_t range =
          __reduce_max_sync(kAllLanes, __float_as_uint(largest_magnitude(values)));
      if (lane == 0) ranges[place.row * spans_ + place.col / kSpanElements] = range;
    });
    __syncthreads();
    if (rereads && normed()) load_weights(0);
    finish_spans(sums, rereads, rereads && normed(), [&](int, Place place, uint4 values) {
      uint32_t range = 0;
#pragma unroll 1
      for (int span = lane; span < spans_; span += kWarpSize)
        range = max(range, ranges[place.row * spans_ + span]);
      sink(place.row, place.col, values, __uint_as_float(__reduce_max_sync(kAllLanes, range)));
    });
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

  template <typename Visit>
  __device__ void for_each_span(bool loads, bool with_weights, Visit visit) {
#pragma unroll 1
    for (int first = 0; has(first); first += kHeld) {
      if (loads) load(first);
      if (with_weights && first > 0) load_weights(first);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (has(first + i)) visit(span_of(first + i), i);
      }
    }
  }

  __device__ void sum_all_squares(float* sums) {
    if (!normed()) return;
    for_each_span(true, false,
                  [&](int span, int held) { sum_squares(values_[held], sums + span); });
    __syncthreads();
  }

  template <typename Visit>
  __device__ void finish_spans(const float* sums, bool loads, bool norms, Visit visit) {
    int factor_row = -1;
    float factor = 0;
    for_each_span(loads, norms, [&](int span, int held) {
      const Place place = place_of(span);
      if (norms && place.row != factor_row) {
        factor_row = place.row;
        factor = norm_factor(sums + place.row * spans_);
      }
      visit(held, place, norms ? scale(values_[held], factor, weights_[held]) : values_[held]);
    });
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

  __device__ float norm_factor(const float* sums) const {
    float sum = 0;
#pragma unroll 4
    for (int span = 0; span < spans_; ++span) sum += sums[span];
    return rsqrtf(fmaf(sum, rows_.inverse_width, rows_.norm.epsilon));
  }

  __device__ static uint4 scale(uint4 packed, float factor, const Weights& w) {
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
