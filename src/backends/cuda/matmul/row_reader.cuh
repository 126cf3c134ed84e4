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
  // Finds the first spans and fetches the norm's weights, so it belongs before wait_for_previous().
  __device__ RowReader(const Rows& rows, int first_row, int count)
      : rows_(rows),
        data_(rows.data + first_row * rows.stride),
        spans_(rows.spans()),
        total_(count * spans_) {
    if (normed()) load_weights(0);
    // The empty statements keep this arithmetic from being put off until after the wait.
    asm volatile("" : "+l"(data_));
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      values_[i].x = offset_of(span_of(i));
      asm volatile("" : "+r"(values_[i].x));
    }
  }

  // Asks for the first spans. It must come once, before read().
  __device__ void start() {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) values_[i] = load_at(static_cast<int>(values_[i].x));
  }

  // Calls sink(row, col, eight BF16 values, range) from whole warps; the last span is padded with
  // zeros. With kRanges, the range is the row's greatest magnitude. `sums` is shared memory for two
  // floats per span. All threads of the block must come here.
  template <bool kRanges, typename Sink>
  __device__ void read(float* sums, Sink sink) {
    auto* ranges = reinterpret_cast<uint32_t*>(sums + total_);
    const bool surveys = normed() || kRanges;
    if (surveys) {
      for_each_span(false, kRanges && normed(), [&](int span, int held) {
        if (normed()) sum_squares(values_[held], sums + span);
        if (kRanges) find_range(held, ranges + span);
      });
      __syncthreads();
      if (kRanges && normed() && has(kHeld)) load_weights(0);
    }
    int known_row = -1;
    float factor = 0;
    float range = 0;
    for_each_span(surveys && has(kHeld), normed(), [&](int span, int held) {
      const Place place = place_of(span);
      if (surveys && place.row != known_row) {
        known_row = place.row;
        if (kRanges) range = row_range(ranges + place.row * spans_);
        if (normed()) factor = norm_factor(sums + place.row * spans_);
        // Rounding keeps the order of magnitudes, so the greatest stays the greatest.
        if (kRanges && normed()) range = round_bf16(range * factor);
      }
      sink(place.row, place.col, normed() ? normalize(held, factor) : values_[held], range);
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

  // Negative beyond the rows.
  __device__ int offset_of(int span) const {
    const Place place = place_of(span);
    return place.inside ? place.row * static_cast<int>(rows_.stride) + place.col : -1;
  }

  __device__ uint4 load_at(int offset) const {
    return offset >= 0 ? __ldcg(reinterpret_cast<const uint4*>(data_ + offset)) : uint4{};
  }

  __device__ void load(int first) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) values_[i] = load_at(offset_of(span_of(first + i)));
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
  __device__ void for_each_span(bool loads_first, bool with_weights, Visit visit) {
#pragma unroll 1
    for (int first = 0; has(first); first += kHeld) {
      if (loads_first || first > 0) load(first);
      if (with_weights && first > 0) load_weights(first);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (has(first + i)) visit(span_of(first + i), i);
      }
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

  __device__ float norm_factor(const float* sums) const {
    float sum = 0;
#pragma unroll 4
    for (int span = 0; span < spans_; ++span) sum += sums[span];
    return rsqrtf(fmaf(sum, rows_.inverse_width, rows_.norm.epsilon));
  }

  // Times the norm's weights, if there are any.
  __device__ void weigh(int held, float (&values)[8]) const {
    unpack_bf16(values_[held], values);
    if (!normed()) return;
    const Weights& w = weights_[held];
    const float weights[8] = {w.low.x,  w.low.y,  w.low.z,  w.low.w,
                              w.high.x, w.high.y, w.high.z, w.high.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] *= weights[i];
  }

  __device__ uint4 normalize(int held, float factor) const {
    float values[8];
    weigh(held, values);
#pragma unroll
    for (float& value : values) value *= factor;
    return pack_bf16(values);
  }

  __device__ void find_range(int held, uint32_t* to) const {
    float values[8];
    weigh(held, values);
    const uint32_t range = __reduce_max_sync(kAllLanes, __float_as_uint(largest_magnitude(values)));
    if (threadIdx.x % kWarpSize == 0) *to = range;
  }

  __device__ float row_range(const uint32_t* ranges) const {
    const int lane = threadIdx.x % kWarpSize;
    uint32_t range = ranges[min(lane, spans_ - 1)];
#pragma unroll 1
    for (int first = kWarpSize; first < spans_; first += kWarpSize) {
      range = max(range, ranges[min(first + lane, spans_ - 1)]);
    }
    return __uint_as_float(__reduce_max_sync(kAllLanes, range));
  }

  const Rows& rows_;
  const uint16_t* data_;
  int spans_;
  int total_;
  uint4 values_[kHeld];  // Until start(), each holds its offset.
  Weights weights_[kHeld] = {};
};

}  // namespace plait::cuda
