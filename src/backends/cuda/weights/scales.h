// The scales that a matrix keeps apart from its elements.
#pragma once

#include <vector>

#include "ops/weights.h"

namespace plait::cuda {

// The contents of Matrix::scales, as packed.h lays them out, with zeros for row_offsets. Throws
// ConfigError if any scale of the source, among its elements too, is beyond the kernels' range.
std::vector<float> gather_scales(const MatrixSource& source);

// Throws ConfigError for a scale of one byte that the kernels cannot take.
void check_byte_scales(const MatrixSource& source);

}  // namespace plait::cuda
