// Which rows and weights each tile of a product takes.
#pragma once

#include "backends/cuda/matmul/product.h"
#include "backends/cuda/ptx/common.cuh"

namespace plait::cuda {

struct Tile {
  const PackedMatrix* weight;
  const int32_t* list;  // Its output rows, or null when they are consecutive.
  int first_row;
  int rows;
  int section;
  int first_col;

  __device__ int output_row(int i) const {
    return list != nullptr ? __ldcg(list + first_row + i) : first_row + i;
  }
};

// In shared memory.
struct ExpertTiles {
  int counts[kMaxExperts + 1];
  int firsts[kMaxExperts + 2];  // Row tiles before each expert.
};

template <int kRows, int kHalf>
class TileSchedule {
 public:
  // For all threads of the block. With experts, it waits for their lists.
  __device__ TileSchedule(const Product& p, ExpertTiles& table)
      : p_(p),
        table_(table),
        row_tiles_(ceil_div(p.rows, kRows)),
        column_tiles_(column_tiles(p.weight, kHalf)) {
    if (p.expert_count == 0) return;
    if (!p.lists_settled) wait_for_previous();
    for (int i = threadIdx.x; i < p.expert_count; i += blockDim.x) {
      table.counts[i] = __ldcg(p.lists.counts + (p.first_expert + i) * kCounterStride);
    }
    __syncthreads();
    if (threadIdx.x < kWarpSize) number_tiles(table);
    __syncthreads();
    row_tiles_ = table.firsts[p.expert_count];
  }

  __device__ int count() const { return row_tiles_ * column_tiles_; }

  __device__ Tile at(int index) const {
    const int cols = p_.weight.gated ? kHalf : 2 * kHalf;
    if (p_.expert_count == 0) {
      // Tiles that run together cover a near-square patch, so that L2 serves most of their reads.
      constexpr int kBand = 16;
      const int band = index / (kBand * column_tiles_);
      const int within = index - band * kBand * column_tiles_;
      const int height = min(kBand, row_tiles_ - band * kBand);
      const int row = (band * kBand + within % height) * kRows;
      return {&p_.weight, nullptr, row, min(kRows, p_.rows - row), 0, within / height * cols};
    }
    const int row_tile = index / column_tiles_;
    int low = 0;
    for (int high = p_.expert_count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (table_.firsts[middle] <= row_tile ? low : high) = middle;
    }
    const int expert = p_.first_expert + low;
    const bool shared = expert == p_.lists.experts;
    const int row = (row_tile - table_.firsts[low]) * kRows;
    return {shared ? &p_.shared : &p_.weight,
            p_.lists.rows + int64_t{expert} * p_.lists.capacity,
            row,
            min(kRows, table_.counts[low] - row),
            shared ? 0 : expert * p_.weight.sections_per_matrix(),
            (index - row_tile * column_tiles_) * cols};
  }

  struct Weights {
    const std::byte* elements;
    const float* scales;
  };

  // The first block of row `row` of a tile's 2 · kHalf. Rows past the padding repeat the first
  // half.
  __device__ Weights weights(const Tile& tile, int row) const {
    int section = tile.section;
    int stored = tile.first_col + row;
    if (row >= kHalf && (p_.weight.gated || stored >= p_.weight.padded_rows)) {
      section += p_.weight.gated ? 1 : 0;
      stored -= kHalf;
    }
    return {tile.weight->stored(section, stored), tile.weight->scales_of(section, stored)};
  }

 private:
  __device__ void number_tiles(ExpertTiles& table) const {
    const int share = ceil_div(p_.expert_count, kWarpSize);
    const int begin = min(static_cast<int>(threadIdx.x) * share, p_.expert_count);
    const int end = min(begin + share, p_.expert_count);
    int own = 0;
    for (int i = begin; i < end; ++i) own += ceil_div(table.counts[i], kRows);
    int next = lane_prefix_sum(own) - own;
    for (int i = begin; i < end; ++i) {
      table.firsts[i] = next;
      next += ceil_div(table.counts[i], kRows);
    }
    if (threadIdx.x == kWarpSize - 1) table.firsts[p_.expert_count] = next;
  }

  const Product& p_;
  const ExpertTiles& table_;
  int row_tiles_;
  int column_tiles_;
};

}  // namespace plait::cuda
