#include "models/deepseek/table.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>

namespace plait::test {
namespace {

template <typename T>
double load(const void* data, size_t index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(data) + index * sizeof(T), sizeof(T));
  return static_cast<double>(value);
}

}  // namespace

Table table_of(const StoredTensor& tensor) {
  const std::string& type = tensor.dtype_name;
  PLAIT_CHECK(type == "F32" || type == "I32" || type == "I64" || type == "U8");
  const auto read = type == "F32"   ? load<float>
                    : type == "I32" ? load<int32_t>
                    : type == "I64" ? load<int64_t>
                                    : load<uint8_t>;
  const int64_t cols =
      std::reduce(tensor.dims.begin() + 1, tensor.dims.end(), int64_t{1}, std::multiplies());
  Table table(tensor.dims[0], Row(cols));
  size_t index = 0;
  for (Row& row : table) {
    for (double& value : row) value = read(tensor.bytes.data(), index++);
  }
  return table;
}

Table table_of(const Tensor& tensor) {
  PLAIT_CHECK(tensor.dtype == DType::kF32 || tensor.dtype == DType::kI32);
  const auto read = tensor.dtype == DType::kF32 ? load<float> : load<int32_t>;
  Table table(tensor.rows, Row(tensor.cols));
  for (int row = 0; row < tensor.rows; ++row) {
    for (int col = 0; col < tensor.cols; ++col) table[row][col] = read(tensor.row<void>(row), col);
  }
  return table;
}

std::vector<double> row_errors(const Table& got, const Table& want) {
  std::vector<double> errors(std::max(got.size(), want.size()), INFINITY);
  for (size_t row = 0; row < std::min(got.size(), want.size()); ++row) {
    if (got[row].size() != want[row].size()) continue;
    errors[row] = 0;
    for (size_t col = 0; col < want[row].size(); ++col) {
      const double error = std::fabs(got[row][col] - want[row][col]);
      errors[row] = std::isnan(error) ? INFINITY : std::max(errors[row], error);
    }
  }
  return errors;
}

}  // namespace plait::test
