// How keys and values lie in a page of a BF16 cache.
//
// Each KV head has a tile of keys, then a tile of values. A tile is stored just as the tensor cores
// read it from shared memory, so loading one is a flat copy: groups of eight tokens, each group in
// slabs of 64 dimensions, with wgmma's 128-byte swizzle, which keeps ldmatrix free of conflicts
// too.
//
// Within each 32 dimensions of a value, the 16 words are transposed as a 4×4 matrix. That leaves
// each lane's accumulators holding eight adjacent outputs.
#pragma once

#include "backends/cuda/attention/launch.h"
#include "backends/cuda/ptx/common.cuh"

namespace plait::cuda::attn {

inline constexpr int kPieceBytes = 16;
inline constexpr int kPieceDims = 8;
inline constexpr int kSlabBytes = 1024;

template <int kDim>
struct Tile {
  static constexpr int kPieces = kDim / kPieceDims;  // In a row.
  static constexpr int kGroupBytes = 8 * kPieces * kPieceBytes;
  static constexpr int kBytes = kPageTokens / 8 * kGroupBytes;

  __device__ static int offset(int row, int piece) {
    return row / 8 * kGroupBytes + piece / 8 * kSlabBytes + row % 8 * 128 +
           ((piece % 8) ^ (row % 8)) * kPieceBytes;
  }

  // The row that the tile's n-th piece in memory belongs to.
  __device__ static int row_of(int n) { return n / (8 * kPieces) * 8 + n / 8 % 8; }

  // A KV head's keys in page `index` of a sequence. Its values are kBytes further on.
  __device__ static std::byte* keys(const Params& p, int slot, int index, int kv_head) {
    return p.slots.page(p.cache, slot, index) + kv_head * 2 * kBytes;
  }
};

// The first of the two dimensions in word `word` of piece `piece` of a stored value.
__device__ __forceinline__ int value_dim(int piece, int word) {
  return piece / 4 * 32 + word * 8 + piece % 4 * 2;
}

}  // namespace plait::cuda::attn
