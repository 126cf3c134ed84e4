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
  int place;  // Of its first row, among those of all tiles.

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
    row_tiles_ = __shfl_sync(kAllLanes, table.firsts[p.expert_count], 0);
  }

  __device__ int count() const { return row_tiles_ * column_tiles_; }

  __device__ Tile at(int index) const {
    if (p_.expert_count == 0) return of_matrix(index);
    const int row_tile = index / column_tiles_;
    int low = 0;
    for (int high = p_.expert_count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (table_.firsts[middle] <= row_tile ? low : high) = middle;
    }
    return of_expert(index, row_tile, low);
  }

  // Sooner, when a whole warp wants the same tile.
  __device__ Tile at_in_warp(int index) const {
    constexpr int kStride = ceil_div(kMaxExperts + 1, kWarpSize);
    if (p_.expert_count == 0) return of_matrix(index);
    const int row_tile = index / column_tiles_;
    const auto last_begun = [&](int first, int stride) {
      const int i =
          min(first + static_cast<int>(threadIdx.x % kWarpSize) * stride, p_.expert_count);
      return first + (__popc(__ballot_sync(kAllLanes, table_.firsts[i] <= row_tile)) - 1) * stride;
    };
    return of_expert(index, row_tile, last_begun(last_begun(0, kStride), 1));
  }

  // Before the lists are known: the weights that a tile would have if every expert had one.
  __device__ static Tile guess(const Product& p, int index) {
    const int columns = column_tiles(p.weight, kHalf);
    return weights_of(p, min(p.first_expert + index / columns, p.lists.experts), index % columns);
  }

  struct Weights {
    const std::byte* elements;
    const float* scales;
  };

  // The first block of row `row` of a tile's 2 · kHalf. Rows past the padding repeat the first
  // half.
  __device__ static Weights weights(const Product& p, const Tile& tile, int row) {
    int section = tile.section;
    int stored = tile.first_col + row;
    if (row >= kHalf && (p.weight.gated || stored >= p.weight.padded_rows)) {
      section += p.weight.gated ? 1 : 0;
      stored -= kHalf;
    }
    return {tile.weight->stored(section, stored), tile.weight->scales_of(section, stored)};
  }

 private:
  __device__ static int tile_cols(const Product& p) { return p.weight.gated ? kHalf : 2 * kHalf; }

  // Tiles that run together cover a near-square patch, so that L2 serves most of their reads.
  __device__ Tile of_matrix(int index) const {
    constexpr int kBand = 16;
    const int band = index / (kBand * column_tiles_);
    const int within = index - band * kBand * column_tiles_;
    const int height = min(kBand, row_tiles_ - band * kBand);
    const int row = (band * kBand + within % height) * kRows;
    return {.weight = &p_.weight,
            .first_row = row,
            .rows = min(kRows, p_.rows - row),
            .first_col = within / height * tile_cols(p_),
            .place = row};
  }

  // A tile without rows. The shared expert comes after the routed ones.
  __device__ static Tile weights_of(const Product& p, int expert, int column_tile) {
    const bool shared = expert == p.lists.experts;
    return {.weight = shared ? &p.shared : &p.weight,
            .section = shared ? 0 : expert * p.weight.sections_per_matrix(),
            .first_col = column_tile * tile_cols(p)};
  }

  // `entry` is the expert's place in the table.
  __device__ Tile of_expert(int index, int row_tile, int entry) const {
    const int expert = p_.first_expert + entry;
    Tile tile = weights_of(p_, expert, index - row_tile * column_tiles_);
    tile.list = p_.lists.rows + int64_t{expert} * p_.lists.capacity;
    tile.first_row = (row_tile - table_.firsts[entry]) * kRows;
    tile.rows = min(kRows, table_.counts[entry] - tile.first_row);
    tile.place = row_tile * kRows;
    return tile;
  }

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
