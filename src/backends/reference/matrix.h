// The reference's weights, and the products of ops/linear.h.
#pragma once

#include <vector>

#include "backends/reference/arithmetic.h"
#include "ops/weights.h"

namespace plait::reference {

// Dummy weights are never stored: a row is worked out from the formula when it is needed.
Matrix load_matrix(const MatrixSource& source);

// Row `row` of matrix number `index`, with its scales applied.
Vector weight_row(const Matrix& matrix, int index, int row);

// Matrix number `index` times each input: all its rows, not gated and not rounded.
std::vector<Vector> raw_products(const Matrix& matrix, int index, std::vector<Vector> inputs);

// The same, gated if the matrix is.
std::vector<Vector> multiply(const Matrix& matrix, int index, std::vector<Vector> inputs);

}  // namespace plait::reference
