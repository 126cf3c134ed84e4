// How microscaled matrices lie on the GPU.
//
// A matrix is panels of 64 rows, each a run of slabs of 64 columns, padded with zeros to an even
// count. A gated matrix has its gates and ups in turn. A warp takes 16 rows of a slab, and its lane
// 4g + t rows 2g and 2g + 1, which are the rows g and g + 8 of a product's left operand. For each
// group of 32 columns, the lane has those at 8i + 2t and 8i + 2t + 1, in words of codes.cuh:
//
//   FP8  [warp][group][lane][i / 2][row] words, then BF16 scales [warp][group][row]
//   FP4  [warp][lane][group][row] words, then the scales' exponents [warp][g][group][row]
//
// Scales make up for the words' shortfall; with FP4, for all but a factor of kFP4Factor.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/weights.h"

namespace plait::cuda::mx {

inline constexpr int kPanelRows = 64;
inline constexpr int kSlabCols = 64;
inline constexpr float kFP4Factor = 256;

// What is added to an E8M0 scale, which must then stay below 255.
PLAIT_HOST_DEVICE constexpr int scale_shift(bool fp4) { return fp4 ? 118 : 120; }
PLAIT_HOST_DEVICE constexpr int element_bytes(bool fp4) {
  return kPanelRows * kSlabCols / (fp4 ? 2 : 1);
}
PLAIT_HOST_DEVICE constexpr int slab_bytes(bool fp4) {
  return element_bytes(fp4) + (fp4 ? 128 : 32);
}

struct Packed {
  std::byte* data = nullptr;
  bool fp4 = false;
  bool gated = false;
  int count = 0;
  int rows = 0;
  int cols = 0;
  int panels = 0;  // Of each matrix.
  int slabs = 0;   // Of each panel.

  static Packed of(const Matrix& matrix) {
    const MatrixShape& shape = matrix.shape;
    return {static_cast<std::byte*>(matrix.elements.get()),
            shape.format == WeightFormat::kMXFP4,
            shape.gated,
            shape.count,
            shape.rows,
            shape.cols,
            ceil_div(shape.rows, kPanelRows),
            2 * ceil_div(shape.cols, 2 * kSlabCols)};
  }

  PLAIT_HOST_DEVICE int panel_bytes() const { return slabs * slab_bytes(fp4); }
  size_t bytes() const { return size_t{1} * count * panels * panel_bytes(); }
  PLAIT_HOST_DEVICE std::byte* panel(int matrix, int index) const {
    return data + (int64_t{matrix} * panels + index) * panel_bytes();
  }
};

}  // namespace plait::cuda::mx
