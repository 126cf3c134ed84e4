#include "backends/conformance/harness/grid.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ops/dummy.h"
#include "ops/weights.h"

namespace plait::conformance {

bool is_poison(std::span<const uint8_t> bytes) {
  return bytes.empty() || (bytes[0] == kPoison &&
                           std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

Grid::Grid(DType dtype, int rows, int cols)
    : dtype_(dtype), rows_(rows), cols_(cols), bytes_(rows * row_bytes(), kPoison) {}

double Grid::at(int row, int col) const {
  if (dtype_ == DType::kI32) return reinterpret_cast<const int32_t*>(this->row(row))[col];
  return load_as_float(this->row(row), dtype_, col);
}

void Grid::set(int row, int col, double value) {
  uint8_t* start = this->row(row);
  if (dtype_ == DType::kI32) {
    reinterpret_cast<int32_t*>(start)[col] = static_cast<int32_t>(value);
  } else if (dtype_ == DType::kF32) {
    reinterpret_cast<float*>(start)[col] = static_cast<float>(value);
  } else {
    reinterpret_cast<uint16_t*>(start)[col] = float_to_bf16(static_cast<float>(value));
  }
}

Grid Grid::pick(std::span<const int> rows) const {
  Grid result(dtype_, static_cast<int>(rows.size()), cols_);
  for (int i = 0; i < result.rows_; ++i) std::memcpy(result.row(i), row(rows[i]), row_bytes());
  return result;
}

Grid Grid::pick_range(int first_row, int rows) const {
  Grid result(dtype_, rows, cols_);
  std::copy_n(row(first_row), result.bytes_.size(), result.bytes_.begin());
  return result;
}

void Grid::clear(int row, int first_col) {
  std::fill(this->row(row) + first_col * size_of(dtype_), this->row(row + 1), 0);
}

Grid rounded(Grid grid, Rounding rounding) {
  const EntryFormat plain{.width = grid.cols(), .dtype = grid.dtype()};
  std::vector<float> values(grid.cols());
  for (int row = 0; row < grid.rows(); ++row) {
    auto* bytes = reinterpret_cast<std::byte*>(grid.row(row));
    plain.decode(bytes, values.data());
    round_groups(rounding, values);
    plain.encode(values.data(), bytes);
  }
  return grid;
}

Grid scaled(Grid grid, double factor) {
  for (int row = 0; row < grid.rows(); ++row) {
    for (int col = 0; col < grid.cols(); ++col) grid.set(row, col, factor * grid.at(row, col));
  }
  return grid;
}

int random_below(uint64_t seed, uint64_t index, int limit) {
  return static_cast<int>(keyed_bits(seed, index) % limit);
}

std::vector<float> random_floats(uint64_t seed, size_t count, float low, float high) {
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i) {
    values[i] = low + (high - low) * unit_interval(keyed_bits(seed, i));
  }
  return values;
}

Grid random_grid(uint64_t seed, DType dtype, int rows, int cols, float rms) {
  Grid grid(dtype, rows, cols);
  const float limit = rms * std::sqrt(3.0F);
  for (int row = 0; row < rows; ++row) {
    for (int col = 0; col < cols; ++col) {
      grid.set(row, col, limit * dummy_unit(seed, uint64_t{1} * row * cols + col));
    }
  }
  return grid;
}

Grid random_activations(uint64_t seed, int rows, int cols) {
  Grid grid = random_grid(seed, DType::kBF16, rows, cols);
  for (int row = 0; row < rows; ++row) {
    const auto ranges = random_floats(keyed_bits(seed, row), cols / kScaleBlock + 1, 0.2F, 1.7F);
    for (int col = 0; col < cols; ++col) {
      const bool zero = row == 1 && col < kScaleBlock;
      grid.set(row, col, zero ? 0 : grid.at(row, col) * ranges[col / kScaleBlock]);
    }
  }
  return grid;
}

}  // namespace plait::conformance
