// Weights, repacked into the panels of kernels.h in their stored precision.
#pragma once

#include <cstdint>
#include <string>

#include "backends/cpu/context.h"
#include "ops/weights.h"

namespace plait::cpu {

// The kernel that multiplies such a matrix, after expanding it if it must.
const TileKernel& kernel_for(const Kernels& kernels, const MatrixShape& shape);
std::string describe_kernel(const Kernels& kernels, const MatrixShape& shape);

// One panel's part of a Matrix. What its format lacks is null.
struct Panel {
  uint8_t* elements;
  float* scales;    // [kPanelWidth]
  int32_t* excess;  // [kPanelWidth] What the inputs' offset and zero add to a sum of integers.
  uint8_t* groups;  // As in PackedPanel; for kFP8Block, a float for each half of the panel.
};

// A panel holds kPanelWidth rows of a matrix; a gated one's holds kHalfPanel gate rows, then their
// up rows. Zeros pad the last panel, and each one's depth. Scales make up for kE4M3Shortfall.
struct PanelLayout {
  PanelLayout(const Kernels& kernels, const MatrixShape& shape);

  // `index` counts through all the matrices.
  Panel panel(const Matrix& matrix, int64_t index) const;

  const TileKernel& kernel;
  bool integers;
  bool packed;  // Must be expanded.
  int outputs;  // Of a panel.
  int panels;   // In each matrix.
  int depth;
  int64_t bytes;  // Of a panel's elements.
  int groups;
  int group_bytes;
  int row_bytes;    // Of a panel's scales and excess, which its groups follow.
  int scale_bytes;  // Of all three.
};

Matrix load_matrix(const Context& context, Device& device, const MatrixSource& source);

// Copies out one row of a BF16 matrix that is not gated.
void unpack_row(const Kernels& kernels, const Matrix& matrix, int row, uint16_t* out);

}  // namespace plait::cpu
