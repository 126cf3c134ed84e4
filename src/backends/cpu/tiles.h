// Activations, repacked into the tiles of kernels.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/context.h"

namespace plait::cpu {

// BF16 values, or what a quantiser of kernels.h wrote, with a scale for each group of inputs.
struct InputRow {
  const uint16_t* values;
  const float* scales = nullptr;
};

// Rows in a kernel's full tiles, and one shorter tile with the rest.
class Tiles {
 public:
  struct Tile {
    std::byte* data;
    float* scales;  // [group of inputs][row], or null.
    int rows;
    int element_bytes;

    // The tile that begins at input `k`.
    std::byte* from(int k) const { return data + int64_t{k} * rows * element_bytes; }
  };

  Tiles() = default;
  Tiles(const TileKernel& kernel, Scratch::Scope& scope, int rows, int cols, int groups = 0);

  int rows() const { return rows_; }
  int64_t row_bytes() const { return row_bytes_; }

  // The memory of these rows, tiled anew from the first of them.
  Tiles row_range(int first, int count) const;
  // The tile that begins at `row`.
  Tile tile(int row) const;
  void set_row(int row, InputRow x) const;
  void set_row(int row, const uint16_t* x) const { set_row(row, InputRow{x}); }

 private:
  const TileKernel* kernel_ = nullptr;
  std::byte* data_ = nullptr;
  float* scales_ = nullptr;
  int rows_ = 0;
  int cols_ = 0;
  int groups_ = 0;
  int64_t row_bytes_ = 0;
};

}  // namespace plait::cpu
