// A product of microscaled weights and BF16 rows, cut into tiles of rows.
//
// Weights are expanded in registers and are the left operand, so a tile may have any height. Each
// result is one chain of additions, 16 columns at a time from first to last. So the choice of
// kernel and tile changes no result.
#pragma once

#include "backends/cuda/microscaled/packed.h"
#include "backends/cuda/queue.h"
#include "base/tensor.h"

namespace plait::cuda::mx {

inline constexpr int kTallRows = 160;  // Of a tile for wgmma, which takes kTallPanels panels.
inline constexpr int kTallPanels = 4;

struct alignas(16) Tile {
  int matrix = 0;  // Among the experts, the last is the shared one.
  int first = 0;
  int rows = 0;
};

// The slots of a mixture, sorted by expert. The shared expert's come first.
struct Lists {
  Tile* tiles = nullptr;  // [Product::tiles] Those that are left over come last, and have no rows.
  int32_t* slots = nullptr;  // The row of the output for each place.
  float* weights = nullptr;  // By place. A gated product's results are multiplied by them.
};

struct Product {
  Packed weight;
  Tensor x;
  Tensor out;
  bool rounds = false;
  int rows = 0;  // Of each matrix, or with lists, of the shared expert.
  int tile_rows = 0;
  int tiles = 0;

  Lists lists;
  Packed shared;
  int slots_per_input = 1;
  float limit = 0;
  bool lists_settled = false;  // They were complete before the previous kernel ended its wait.

  PLAIT_HOST_DEVICE bool listed() const { return lists.tiles != nullptr; }
  // Whether the tile may be looked up before the previous kernel has ended.
  PLAIT_HOST_DEVICE bool foreseen(int index) const {
    return !listed() || lists_settled || index * tile_rows < rows;
  }
  PLAIT_HOST_DEVICE Tile tile(int index) const {
    const int first = (listed() ? index : index / weight.count) * tile_rows;
    if (first >= rows) return lists.tiles[index];
    return {listed() ? weight.count : index % weight.count, first,
            rows - first < tile_rows ? rows - first : tile_rows};
  }
  PLAIT_HOST_DEVICE bool fp4(const Tile& tile) const {
    return tile.matrix == weight.count ? shared.fp4 : weight.fp4;
  }
  PLAIT_HOST_DEVICE const std::byte* panel(const Tile& tile, int index) const {
    return tile.matrix == weight.count ? shared.panel(0, index) : weight.panel(tile.matrix, index);
  }
  PLAIT_HOST_DEVICE int output_row(const Tile& tile, int i) const {
    return listed() ? lists.slots[tile.first + i] : tile.first + i;
  }
  // In pieces of 16 bytes from the start of x.
  PLAIT_HOST_DEVICE uint32_t input_piece(const Tile& tile, int i) const {
    const uint32_t row = output_row(tile, i) / slots_per_input;
    return row * static_cast<uint32_t>(x.stride / 8) +
           (listed() ? 0 : tile.matrix * weight.cols / 8);
  }
};

// For matrices that take so many rows each, on average.
int choose_tile_rows(const Queue& queue, const Packed& weight, double rows, bool listed);

void multiply(Queue& queue, const Product& product);

// What `multiply` chooses between.
void multiply_mma(Queue& queue, const Product& product);
void multiply_ring(Queue& queue, const Product& product);
void multiply_wgmma(Queue& queue, const Product& product);

}  // namespace plait::cuda::mx
