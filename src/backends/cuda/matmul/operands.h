// What matrix kernels read and write, besides weights.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/weights/packed.h"
#include "base/portable.h"
#include "ops/linear.h"

namespace plait::cuda {

inline constexpr int kSpanElements = 256;

// BF16 rows as an op receives them, with the norm to apply first, if it has weights.
struct Rows {
  const uint16_t* data = nullptr;
  int64_t stride = 0;
  int count = 0;
  int width = 0;
  float inverse_width = 0;
  Norm norm;
  uint32_t span_inverse = 0;  // ⌈2³¹ / spans⌉, to divide by.

  // The previous kernel has held this one back until the rows were final (NarrowOptions).
  bool settled = false;

  static Rows of(const Tensor& x, const Norm& norm = {}) {
    PLAIT_CHECK(x.dtype == DType::kBF16 && x.cols % 8 == 0);
    return {x.row<uint16_t>(),
            x.stride,
            x.rows,
            x.cols,
            1.0F / static_cast<float>(x.cols),
            norm,
            0x7fffffffU / ceil_div(x.cols, kSpanElements) + 1};
  }

  PLAIT_HOST_DEVICE int spans() const { return ceil_div(width, kSpanElements); }
};

// Rows in the element type of the weights that they will meet. Those that we write ourselves are
// swizzled: block after block of all rows, as tensor cores read them, so that a tile is one copy.
struct Activations {
  std::byte* data = nullptr;
  int64_t row_stride = 0;
  int64_t block_stride = 0;
  int row_bytes = 0;  // What lies beyond counts as zero.
  bool swizzled = false;
  float* scales = nullptr;  // Quantised: [groups of 128, scale_stride]. A row's own is in each.
  int scale_stride = 0;
  bool tiled = false;  // Experts' rows lie tile after tile, each at its Tile::place.

  static Activations of(const Tensor& bf16) {
    return {bf16.row<std::byte>(), 2 * bf16.stride, kBlockBytes, 2 * bf16.cols};
  }

  PLAIT_HOST_DEVICE std::byte* at(int row, unsigned byte) const {
    const unsigned within = (byte % kBlockBytes) ^ (swizzled ? (row & 7) * 16 : 0);
    return data + byte / kBlockBytes * block_stride + row * row_stride + within;
  }
};

struct Output {
  void* data = nullptr;
  int64_t stride = 0;
  int cols = 0;
  const float* bias = nullptr;
  bool f32 = false;
  bool accumulate = false;
  bool aligned = false;  // Every eight columns can be moved as 16-byte words.

  static Output of(const Tensor& out, const float* bias = nullptr, bool accumulate = false) {
    const uintptr_t offsets =
        reinterpret_cast<uintptr_t>(out.data) | out.stride * size_of(out.dtype);
    return {out.data,
            out.stride,
            out.cols,
            bias,
            out.dtype == DType::kF32,
            accumulate,
            offsets % 16 == 0 && out.cols % 8 == 0};
  }
};

}  // namespace plait::cuda
