// Weights, repacked into the panels of kernels.h in their stored precision.
#pragma once

#include <cstdint>

#include "backends/cpu/context.h"
#include "ops/weights.h"

namespace plait::cpu {

// A panel holds kPanelWidth rows of a matrix; a gated one's holds kHalfPanel gate rows, then their
// up rows. Zero rows pad the last. FP8 scales are [panel][group of inputs][half of the panel].
struct PanelLayout {
  explicit PanelLayout(const MatrixShape& shape)
      : outputs(shape.gated ? kHalfPanel : kPanelWidth),
        panels(ceil_div(shape.section_rows(), outputs)),
        groups(ceil_div(shape.cols, kScaleBlock)),
        elements(int64_t{shape.cols} * kPanelWidth),
        bytes(elements * (shape.format == WeightFormat::kBF16 ? 2 : 1)) {}

  int outputs;  // Of a panel.
  int panels;   // In each matrix.
  int groups;
  int64_t elements;  // In a panel.
  int64_t bytes;     // Likewise.
};

Matrix load_matrix(const Context& context, Device& device, const MatrixSource& source);

// Copies out one row of a BF16 matrix that is not gated.
void unpack_row(const Matrix& matrix, int row, uint16_t* out);

}  // namespace plait::cpu
