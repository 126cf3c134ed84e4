// How a matrix lies on the device, and how its elements become an engine's right operand.
//
// A panel is 16 rows. It holds the first word of each, then the second of each, and so on, so a
// sub-group reads its operand as one block. Each section of a matrix has whole pairs of panels, and
// each row whole steps, filled up with zeros.
#pragma once

#include "backends/xpu/sycl/engines.h"
#include "backends/xpu/sycl/numbers.h"
#include "ops/weights.h"

namespace plait::xpu {

// The columns that a sub-group takes at a time.
inline constexpr int kStep = 32;

enum class Elements : uint8_t {
  kBF16,
  kE4M3,
  kE5M2,
  kInt8,      // Multiplied as integers.
  kWideInt8,  // Multiplied as BF16, like FP8.
};

constexpr int elements_per_word(Elements elements) { return elements == Elements::kBF16 ? 2 : 4; }

inline Elements elements_of(const MatrixShape& shape) {
  if (shape.format == WeightFormat::kBF16) return Elements::kBF16;
  if (shape.format != WeightFormat::kInt8Row) return shape.e5m2 ? Elements::kE5M2 : Elements::kE4M3;
  return shape.quantizes_input() ? Elements::kInt8 : Elements::kWideInt8;
}

// A step of a panel, as two operands in BF16. Every eight-bit value is exact in that.
template <Elements kElements>
std::array<Right, 2> read_step(Thread thread, const uint32_t* panel, int step) {
  constexpr int kWords = kStep / elements_per_word(kElements);
  const uint32_t* first = panel + step * kWords * kLanes;
  if constexpr (kElements == Elements::kBF16) {
    return {thread.read_striped<8>(first), thread.read_striped<8>(first + 8 * kLanes)};
  } else {
    const auto bits_of = [](uint32_t byte) {
      return std::bit_cast<uint32_t>(kElements == Elements::kE4M3   ? from_e4m3(byte)
                                     : kElements == Elements::kE5M2 ? from_e5m2(byte)
                                                                    : static_cast<int8_t>(byte));
    };
    const Right bytes = thread.read_striped<8>(first);
    std::array<Right, 2> halves;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const uint32_t pair = bytes[i / 2] >> i % 2 * 16;
      halves[i / 8][i % 8] = bits_of(pair) >> 16 | bits_of(pair >> 8);
    }
    return halves;
  }
}

struct Panels {
  Panels() = default;
  explicit Panels(const Matrix& matrix)
      : words(static_cast<uint32_t*>(matrix.elements.get())),
        scales(static_cast<float*>(matrix.scales.get())),
        sections(matrix.shape.sections()),
        section_rows(round_up(matrix.shape.section_rows(), 2 * kLanes)),
        row_words(round_up(matrix.shape.cols, kStep) /
                  elements_per_word(elements_of(matrix.shape))),
        row_blocks(ceil_div(matrix.shape.cols, kScaleBlock)) {}

  int64_t rows() const { return int64_t{sections} * section_rows; }
  int64_t index(int section, int row) const { return int64_t{section} * section_rows + row; }

  // The one that starts at `row`.
  uint32_t* panel(int section, int row) const { return words + index(section, row) * row_words; }
  uint32_t& word(int section, int row, int word) const {
    return panel(section, row - row % kLanes)[word * kLanes + row % kLanes];
  }

  // A matrix has either kind of scale. With INT8, each row's sum follows, for inputs' zero points.
  float* block_scales(int section, int row) const {
    return scales +
           (section * ceil_div(section_rows, kScaleBlock) + row / kScaleBlock) * row_blocks;
  }
  float& row_scale(int section, int row) const { return scales[index(section, row)]; }
  int32_t& row_sum(int section, int row) const {
    return reinterpret_cast<int32_t*>(scales + rows())[index(section, row)];
  }

  uint32_t* words = nullptr;
  float* scales = nullptr;
  int sections = 0;
  int section_rows = 0;
  int row_words = 0;
  int row_blocks = 0;
};

}  // namespace plait::xpu
