// Stores a warp's 16 rows of a tile straight from its accumulators.
#pragma once

#include "backends/cuda/matmul/output.cuh"
#include "backends/cuda/matmul/quantize.cuh"
#include "backends/cuda/matmul/tiles.cuh"

namespace plait::cuda {

// A thread's sums: two rows, and in each, eight neighbouring columns of every 32 (see shuffle_row).
template <int kHalf>
struct Accumulators {
  static constexpr int kRuns = 2 * kHalf / kShuffledRows;

  float sums[kHalf] = {};

  __device__ float& at(int row, int run, int i) {
    return sums[16 * run + i / 2 * 4 + 2 * row + i % 2];
  }

  __device__ void get(int row, int run, float (&values)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = at(row, run, i);
  }

  // Adds one block's partial sums, from partials[kFirst] on, to the first or the second half.
  template <int kWhich, int kFirst, int kCount>
  __device__ void add(const float (&partials)[kCount], float upper_scale, float lower_scale) {
#pragma unroll
    for (int i = 0; i < kHalf / 2; ++i) {
      float& sum = sums[kWhich * kHalf / 2 + i];
      sum = fmaf(partials[kFirst + i], i % 4 < 2 ? upper_scale : lower_scale, sum);
    }
  }
};

// A thread's two output rows, negative if absent, and its first column.
struct Corner {
  int rows[2];
  int col;
};

// Calls visit(row, run, column) for each run of eight that starts inside the output.
template <int kRuns, typename Visit>
__device__ __forceinline__ void for_runs(const Output& out, Corner corner, Visit visit) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int col = corner.col + run * kShuffledRows;
      if (corner.rows[row] >= 0 && col < out.cols) visit(row, run, col);
    }
  }
}

// Applies the scales of the weights' rows. With kIntegers, the sums hold the bits of integers, and
// the input rows' scales are still to come too.
template <bool kIntegers, int kHalf>
__device__ __forceinline__ void scale_rows(const Product& p, const Tile& tile, Corner corner,
                                           Accumulators<kHalf>& acc) {
  constexpr int kRuns = Accumulators<kHalf>::kRuns;
  const PackedMatrix& weight = *tile.weight;
  float inputs[2] = {};
#pragma unroll
  for (int row = 0; kIntegers && row < 2; ++row) {
    inputs[row] = __ldcg(p.x.scales + max(corner.rows[row], 0) / p.outputs_per_input);
  }
  const auto index_of = [&](int run) {
    const int up = p.weight.gated && run >= kRuns / 2 ? 1 : 0;
    const int col = corner.col + (run - up * kRuns / 2) * kShuffledRows;
    return (tile.section + up) * p.weight.padded_rows + min(col, p.weight.padded_rows - 8);
  };
  if (kIntegers && weight.row_offsets != nullptr) {
#pragma unroll
    for (int i = 0; i < 8 * kRuns; ++i) {
      const int offset = __ldg(weight.row_offsets + index_of(i / 8) + i % 8);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float& sum = acc.at(row, i / 8, i % 8);
        sum = __int_as_float(__float_as_int(sum) - offset);
      }
    }
  }
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const auto* from = reinterpret_cast<const float4*>(weight.row_scales + index_of(run));
    const float4 low = __ldg(from);
    const float4 high = __ldg(from + 1);
    const float scales[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      float& sum = acc.at(i / 8, run, i % 8);
      sum = kIntegers ? __int2float_rn(__float_as_int(sum)) * (inputs[i / 8] * scales[i % 8])
                      : sum * scales[i % 8];
    }
  }
}

template <int kHalf>
__device__ __forceinline__ void add_old_values(const Output& out, Corner corner,
                                               Accumulators<kHalf>& acc) {
  constexpr int kRuns = Accumulators<kHalf>::kRuns;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    // Loads at a clamped address need no branch, so all of a row's are in flight together.
    const auto* from =
        static_cast<const uint16_t*>(out.data) + max(corner.rows[row], 0) * out.stride;
    uint4 old[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int col = min(corner.col + run * kShuffledRows, out.cols - 8);
      old[run] = __ldcg(reinterpret_cast<const uint4*>(from + col));
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      float values[8];
      unpack_bf16(old[run], values);
#pragma unroll
      for (int i = 0; i < 8; ++i) acc.at(row, run, i) += values[i];
    }
  }
}

template <int kRuns, int kHalf>
__device__ __forceinline__ void store_bf16(const Output& out, Corner corner,
                                           Accumulators<kHalf>& acc) {
  for_runs<kRuns>(out, corner, [&](int row, int run, int col) {
    float values[8];
    acc.get(row, run, values);
    uint16_t* to = static_cast<uint16_t*>(out.data) + corner.rows[row] * out.stride + col;
    *reinterpret_cast<uint4*>(to) = pack_bf16(values);
  });
}

// The first half holds one group of 128 in each row, spread over four lanes.
template <int kHalf>
__device__ __forceinline__ void store_quantized(const Activations& to, Corner corner,
                                                Accumulators<kHalf>& acc) {
  constexpr int kRuns = kScaleBlock / kShuffledRows;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    float values[kRuns][8];
    float largest = 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      acc.get(row, run, values[run]);
      unpack_bf16(pack_bf16(values[run]), values[run]);
      largest = largest_magnitude(values[run], largest);
    }
    const float scale = activation_scale(lane_max<4>(largest));
    if (corner.rows[row] < 0) continue;
    const float factor = inverse_scale(scale);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      *reinterpret_cast<uint2*>(to.at(corner.rows[row], corner.col + run * kShuffledRows)) =
          pack_e4m3(values[run], factor);
    }
    if (corner.col % kScaleBlock == 0) {
      to.scales[int64_t{corner.col / kScaleBlock} * to.scale_stride + corner.rows[row]] = scale;
    }
  }
}

template <int kHalf>
__device__ __forceinline__ void store_tile(const Product& p, Corner corner,
                                           Accumulators<kHalf>& acc) {
  constexpr int kRuns = Accumulators<kHalf>::kRuns;
  const Output& out = p.out;
  if (p.weight.gated) {
#pragma unroll
    for (int i = 0; i < kHalf / 2; ++i) acc.sums[i] = silu(acc.sums[i]) * acc.sums[kHalf / 2 + i];
    if constexpr (kHalf == kScaleBlock) {
      if (p.quantized.data != nullptr) return store_quantized(p.quantized, corner, acc);
    }
    if (out.aligned) return store_bf16<kRuns / 2>(out, corner, acc);
  }

  const auto quad = [&](int row, int run, int i) {
    return float4{acc.at(row, run, i), acc.at(row, run, i + 1), acc.at(row, run, i + 2),
                  acc.at(row, run, i + 3)};
  };
  if (!out.aligned) {
    return for_runs<kRuns>(out, corner, [&](int row, int run, int col) {
      if (p.weight.gated && run >= kRuns / 2) return;
      store_unaligned(out, corner.rows[row], col, quad(row, run, 0));
      store_unaligned(out, corner.rows[row], col + 4, quad(row, run, 4));
    });
  }
  if (out.bias != nullptr) {
    for_runs<kRuns>(out, corner, [&](int row, int run, int col) {
#pragma unroll
      for (int i = 0; i < 8; ++i) acc.at(row, run, i) += out.bias[col + i];
    });
  }
  if (out.accumulate) add_old_values(out, corner, acc);
  if (!out.f32) return store_bf16<kRuns>(out, corner, acc);
  for_runs<kRuns>(out, corner, [&](int row, int run, int col) {
    float* to = static_cast<float*>(out.data) + corner.rows[row] * out.stride + col;
    reinterpret_cast<float4*>(to)[0] = quad(row, run, 0);
    reinterpret_cast<float4*>(to)[1] = quad(row, run, 4);
  });
}

// For the warp whose 16 rows start at row `first` of the tile.
__device__ __forceinline__ Corner corner_of(const Product& p, const Tile& tile, int first) {
  const int lane = threadIdx.x % kWarpSize;
  const int upper = first + lane / 4;
  const auto row = [&](int i) {
    return i >= tile.rows ? -1 : p.quantized.tiled ? tile.place + i : tile.output_row(i);
  };
  return {{row(upper), row(upper + 8)}, tile.first_col + lane % 4 * 8};
}

}  // namespace plait::cuda
