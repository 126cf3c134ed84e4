// A view of a two-dimensional array in host or device memory. It owns nothing.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"
#include "base/error.h"

namespace plait {

struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kBF16;
  int rows = 0;
  int cols = 0;
  int64_t stride = 0;  // Elements from one row to the next.

  static Tensor dense(void* data, DType dtype, int rows, int cols) {
    return {data, dtype, rows, cols, cols};
  }

  // An absent optional argument.
  bool empty() const { return cols == 0; }

  // The address of row `r`. BF16 elements are read as uint16_t.
  template <typename T>
  T* row(int64_t r = 0) const {
    return static_cast<T*>(at(r, 0));
  }

  Tensor row_range(int first, int count) const {
    PLAIT_CHECK(first >= 0 && count >= 0 && first + count <= rows);
    return {at(first, 0), dtype, count, cols, stride};
  }

  Tensor col_range(int first, int count) const {
    PLAIT_CHECK(first >= 0 && count >= 0 && first + count <= cols);
    return {at(0, first), dtype, rows, count, stride};
  }

 private:
  void* at(int64_t r, int64_t c) const {
    return static_cast<std::byte*>(data) + (r * stride + c) * static_cast<int64_t>(size_of(dtype));
  }
};

}  // namespace plait
