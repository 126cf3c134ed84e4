// Tiled products, for any number of rows, by one matrix or by many experts.
//
// Every product kernel sums in one order: a partial sum for each 128-byte block of K, then
// sum = fma(partial, activation scale · weight scale, sum) over the blocks from first to last. So
// the tile may be chosen from the number of rows without changing a bit. INT8 sums are integers. A
// row's scale comes last.
#pragma once

#include <algorithm>

#include "backends/cuda/matmul/operands.h"
#include "backends/cuda/queue.h"
#include "backends/cuda/weights/packed.h"

namespace plait::cuda {

// The most that the slim kernel takes. They must have been swizzled.
inline constexpr int kSlimRows = 32;
inline constexpr int kMaxExperts = 512;
// Counters lie a sector apart, so that atomic additions to them do not queue behind each other.
inline constexpr int kCounterStride = 8;

// The output rows that each expert computes, in any order. The shared expert is the last.
struct ExpertLists {
  int32_t* counts = nullptr;  // [experts + 1, kCounterStride]
  int32_t* rows = nullptr;    // [experts + 1, capacity]
  int capacity = 0;
  int experts = 0;

  // The words between two counts are cleared with them.
  int32_t* spare_zeros(int expert) const { return counts + expert * kCounterStride + 1; }
};

struct Product {
  PackedMatrix weight;
  Activations x;
  int rows = 0;  // Of the output.
  Output out;
  Activations quantized;  // If set, a gated result goes here in place of `out.data`.

  // For Hopper's kernels, unless the weights are expanded.
  bool holds_next = false;     // See NarrowOptions.
  bool settled = false;        // See Rows. The slim kernel waits regardless.
  int32_t* counter = nullptr;  // A zero, for TileWalk.

  // With lists, experts [first_expert, first_expert + expert_count) each take their rows.
  ExpertLists lists;
  int first_expert = 0;
  int expert_count = 0;
  bool lists_settled = false;  // An earlier product has waited for them.
  PackedMatrix shared;         // Of the same shape as `weight`.
  int outputs_per_input = 1;   // Output row r is made from input row r / outputs_per_input.

  // Whether its tiles are known before the previous kernel has ended.
  PLAIT_HOST_DEVICE bool foreseen() const { return expert_count == 0 || lists_settled; }
};

// Rows of x, by twice `half` rows of weights: gate and up rows, or simply two halves.
struct TileShape {
  int rows = 0;
  int half = 0;

  bool slim() const { return rows <= kSlimRows; }
  // Whether a tile holds whole groups of a gated result, and so can quantise them.
  bool quantizes() const { return half == kScaleBlock; }
};

// At most. Each expert may end in a part of a tile.
inline int row_tiles(const Product& product, TileShape tile) {
  return ceil_div(product.rows, tile.rows) + std::min(product.expert_count, product.rows);
}

TileShape choose_tile(const Queue& queue, const Product& product);
void multiply(Queue& queue, const Product& product, TileShape tile);

PLAIT_HOST_DEVICE inline int column_tiles(const PackedMatrix& weight, int half) {
  return ceil_div(weight.rows, weight.gated ? half : 2 * half);
}

// The kernels behind `multiply`, given a bound on the number of tiles.
inline constexpr TileShape kPortableTile{64, 32};
void multiply_portable(Queue& queue, const Product& product, int tiles);
void multiply_hopper(Queue& queue, const Product& product, TileShape tile, int tiles);
void multiply_slim(Queue& queue, const Product& product, TileShape tile);
inline constexpr int kExpandedHalf = 64;
void multiply_expanded(Queue& queue, const Product& product, TileShape tile, int tiles);
size_t expanded_shared_bytes(const PackedMatrix& weight, int rows);

}  // namespace plait::cuda
