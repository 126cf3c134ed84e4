// Test data on the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/dtype.h"
#include "ops/rounding.h"

namespace plait::conformance {

// Memory filled with this is NaN in every floating-point type, and -1 as an integer.
inline constexpr uint8_t kPoison = 0xff;

bool is_poison(std::span<const uint8_t> bytes);

// A dense two-dimensional array of BF16, F32 or I32. It starts as poison.
class Grid {
 public:
  Grid(DType dtype, int rows, int cols);

  DType dtype() const { return dtype_; }
  int rows() const { return rows_; }
  int cols() const { return cols_; }
  size_t row_bytes() const { return cols_ * size_of(dtype_); }
  uint8_t* row(int index) { return bytes_.data() + index * row_bytes(); }
  const uint8_t* row(int index) const { return bytes_.data() + index * row_bytes(); }

  double at(int row, int col) const;
  void set(int row, int col, double value);

  // Row i of the result is row rows[i] of this.
  Grid pick(std::span<const int> rows) const;
  Grid pick_range(int first_row, int rows) const;
  // Zeroes a row from this column on.
  void clear(int row, int first_col = 0);

  // Of the bits.
  bool operator==(const Grid& other) const = default;

 private:
  DType dtype_;
  int rows_;
  int cols_;
  std::vector<uint8_t> bytes_;
};

// With each row through round_groups.
Grid rounded(Grid grid, Rounding rounding);
Grid scaled(Grid grid, double factor);

// In [0, limit).
int random_below(uint64_t seed, uint64_t index, int limit);
std::vector<float> random_floats(uint64_t seed, size_t count, float low, float high);
// Uniform around zero, with this root mean square.
Grid random_grid(uint64_t seed, DType dtype, int rows, int cols, float rms = 1);
// BF16 rows of about unit size, whose groups of 128 differ in range. Row 1 starts with a group of
// zeros.
Grid random_activations(uint64_t seed, int rows, int cols);

}  // namespace plait::conformance
