// Rows of numbers, from a fixture or from an op.
#pragma once

#include <vector>

#include "base/tensor.h"
#include "checkpoint/safetensors.h"

namespace plait::test {

using Row = std::vector<double>;
using Table = std::vector<Row>;

// With a row for each index of the first dimension.
Table table_of(const StoredTensor& tensor);
// In host memory.
Table table_of(const Tensor& tensor);

// The largest error in each row. It is infinite for a NaN, and for a row that is missing or has
// another length.
std::vector<double> row_errors(const Table& got, const Table& want);

}  // namespace plait::test
