#include "backends/cuda/matmul/product.h"

#include <algorithm>
#include <array>
#include <bit>

namespace plait::cuda {
namespace {

struct Candidate {
  TileShape tile;
  int cycles_per_block = 0;  // Roughly, with the operands in L2.
};

constexpr std::array<Candidate, 5> kCandidates{
    {{{128, 128}, 1200}, {{128, 64}, 720}, {{64, 128}, 850}, {{64, 64}, 480}, {{64, 32}, 320}}};

// Exact for one matrix. For experts, as if the rows were spread evenly.
int expected_tiles(const Product& product, TileShape tile) {
  const int experts = std::max(1, std::min(product.expert_count, product.rows));
  return experts * ceil_div(product.rows / experts, tile.rows) *
         column_tiles(product.weight, tile.half);
}

// Each tile expands its weights anew, which costs about as much as multiplying 24 rows.
TileShape choose_expanded_tile(const Queue& queue, const Product& product) {
  const auto cost = [&](int rows) {
    if (expanded_shared_bytes(product.weight, rows) > queue.max_shared_bytes()) return INT64_MAX;
    // Experts' shares of the rows vary, and a tile should hold most of them whole.
    const int share =
        product.expert_count > 1 ? 3 * product.rows / (2 * product.expert_count) + 1 : 0;
    const int64_t turns =
        share > 0 ? ceil_div(share, rows)
                  : ceil_div(expected_tiles(product, {rows, kExpandedHalf}), queue.sm_count());
    // One block leaves its multiprocessor idle for much of the time.
    return std::max<int64_t>(share > 0 ? 0 : 7, 5 * turns) * (24 + rows);
  };
  return {std::ranges::min({8, 16, 32, 64}, {}, cost), kExpandedHalf};
}

}  // namespace

TileShape choose_tile(const Queue& queue, const Product& product) {
  if (product.weight.expanded) return choose_expanded_tile(queue, product);
  if (!queue.hopper()) return kPortableTile;
  if (product.expert_count == 0 && product.rows <= kSlimRows && product.x.swizzled &&
      ceil_div(product.weight.rows, kPanelRows) <= 3 * queue.sm_count()) {
    return {static_cast<int>(std::bit_ceil(std::max(8U, static_cast<unsigned>(product.rows)))),
            kPanelRows / 2};
  }
  const auto cycles = [&](const Candidate& candidate) {
    return int64_t{ceil_div(expected_tiles(product, candidate.tile), queue.sm_count())} *
           candidate.cycles_per_block;
  };
  if (product.expert_count > 1) {
    // Experts stream far more weights than one wave holds, and the widest tile streams them best.
    return {product.rows / product.expert_count > 48 ? 128 : 64, 128};
  }
  return std::ranges::min(kCandidates, {}, cycles).tile;
}

void multiply(Queue& queue, const Product& product, TileShape tile) {
  if (product.rows == 0) return;
  const int tiles = row_tiles(product, tile) * column_tiles(product.weight, tile.half);
  if (product.weight.expanded) {
    multiply_expanded(queue, product, tile, tiles);
  } else if (tile.slim()) {
    multiply_slim(queue, product, tile);
  } else if (queue.hopper()) {
    multiply_hopper(queue, product, tile, tiles);
  } else {
    multiply_portable(queue, product, tiles);
  }
}

}  // namespace plait::cuda
