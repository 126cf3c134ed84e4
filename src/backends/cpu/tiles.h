// Activations, repacked into the tiles of kernels.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/context.h"
#include "ops/weights.h"

namespace plait::cpu {

// Rows in tiles of Kernels::tile_rows, and one shorter tile with the rest. For FP8 weights they are
// quantised, and a tile's scales are [group of inputs][row].
class Tiles {
 public:
  struct Tile {
    std::byte* data;
    float* scales;
    int rows;
    int element_bytes;

    // The tile that begins at input `k`.
    std::byte* from(int k) const { return data + int64_t{k} * rows * element_bytes; }
  };

  Tiles() = default;
  Tiles(const Kernels& kernels, Scratch::Scope& scope, int rows, int cols, WeightFormat format);

  int rows() const { return rows_; }

  // The memory of these rows, tiled anew from the first of them.
  Tiles row_range(int first, int count) const;
  // The tile that begins at `row`.
  Tile tile(int row) const;
  void set_row(int row, const uint16_t* x) const;

 private:
  const Kernels* kernels_ = nullptr;
  std::byte* data_ = nullptr;
  float* scales_ = nullptr;
  int rows_ = 0;
  int cols_ = 0;
  int groups_ = 0;  // 0 unless quantised.
};

}  // namespace plait::cpu
