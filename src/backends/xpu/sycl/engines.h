// The one step that products and attention are made of, on the vector units or the matrix engines.
//
// A sub-group multiplies a few rows by panels of 16 outputs, over 32 bytes of each:
//   left    for each row, lane i has bytes 2i and 2i + 1: one BF16 value, or two INT8.
//   right   for each panel, lane n has all 32 bytes of output n, as 8 words.
//   sums    for each panel and row, lane n has output n, in FP32 or INT32.
// That is the layout of Xe2's `dpas` instruction. Both versions take it, so kernels differ in
// nothing else, and all the rest of them runs on a CPU too. Neither lets one row affect another.
#pragma once

#include <bit>

#include "backends/xpu/sycl/thread.h"
#include "base/dtype.h"

namespace plait::xpu {

using Right = std::array<uint32_t, 8>;

template <size_t kRows>
using Left = std::array<uint16_t, kRows>;

template <typename T, size_t kRows, size_t kPanels>
using Sums = std::array<std::array<T, kRows>, kPanels>;

// Adds the terms first to last, each by a fused multiply-add. matrix_engines.cc has the other.
struct VectorUnits {
  static constexpr int kMostRows = 8;  // More would not fit in the registers.

  template <size_t kRows, size_t kPanels>
  static void multiply(Thread thread, const Left<kRows>& left,
                       const std::array<Right, kPanels>& right, Sums<float, kRows, kPanels>& sums) {
#pragma unroll
    for (int k = 0; k < kLanes; ++k) {
#pragma unroll
      for (size_t row = 0; row < kRows; ++row) {
        const float x = sycl::group_broadcast(thread.lanes(), bf16_to_float(left[row]), k);
#pragma unroll
        for (size_t panel = 0; panel < kPanels; ++panel) {
          const uint32_t pair = right[panel][k / 2];
          const auto w = std::bit_cast<float>(k % 2 == 0 ? pair << 16 : pair & 0xffff0000U);
          sums[panel][row] = sycl::fma(x, w, sums[panel][row]);
        }
      }
    }
  }

  template <size_t kRows, size_t kPanels>
  static void multiply(Thread thread, const Left<kRows>& left,
                       const std::array<Right, kPanels>& right,
                       Sums<int32_t, kRows, kPanels>& sums) {
#pragma unroll
    for (int k = 0; k < 2 * kLanes; ++k) {
#pragma unroll
      for (size_t row = 0; row < kRows; ++row) {
        const int32_t x = sycl::group_broadcast(thread.lanes(), byte_of(left[row], k % 2), k / 2);
#pragma unroll
        for (size_t panel = 0; panel < kPanels; ++panel)
          sums[panel][row] += x * byte_of(right[panel][k / 4], k % 4);
      }
    }
  }

 private:
  static int32_t byte_of(uint32_t word, int index) {
    return static_cast<int8_t>(word >> 8 * index);
  }
};

}  // namespace plait::xpu
