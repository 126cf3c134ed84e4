// Rows of a matrix that have been found and checked, but not read.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/thread_pool.h"
#include "ops/weights.h"

namespace plait {

struct WeightRows {
  // Gives `count` rows from `first` on in the layout of MatrixPart, on any thread. Throws
  // ConfigError for values that cannot be right.
  using Reader = std::function<MatrixPart(int first, int count)>;

  std::string name;
  MatrixShape shape;    // Of one matrix, not gated.
  Reader reader;        // Absent for dummy weights.
  bool copies = false;  // The reader does not merely point into a file, so threads should share it.
  int offset = 0;       // The reader's number for row 0.

  // Throws ConfigError if that would split a block of scales.
  WeightRows slice(int first, int count) const;
  // The same rows, with only these columns. Both ends are multiples of col_granule(), or the row's.
  WeightRows columns(int first, int count) const;
  int col_granule() const;
  MatrixPart read() const { return reader(offset, shape.rows); }
};

// Whether the rows of both may be in one matrix.
bool can_stack(const MatrixShape& a, const MatrixShape& b);

// Of all the rows as one matrix. A static input rule covers every part's range. Throws ConfigError
// if they cannot be stacked.
MatrixShape stacked_shape(std::span<const WeightRows> parts);

// MatrixSource::parts for a matrix of that shape.
std::vector<MatrixPart> read_parts(std::span<const WeightRows> parts, const MatrixShape& shape,
                                   ThreadPool& pool);

// Uninitialised memory that lasts as long as `part`.
void* allocate_bytes(MatrixPart& part, size_t bytes);

template <typename T>
T* allocate(MatrixPart& part, size_t count) {
  return static_cast<T*>(allocate_bytes(part, count * sizeof(T)));
}

}  // namespace plait
