// How matrices lie on the GPU: as the tensor cores read them from shared memory, so that a kernel
// fetches them with plain contiguous copies.
//
// A row is cut into blocks of 128 bytes. A panel is one such block of 64 rows, with the 128-byte
// swizzle. Panels follow each other along K, then down the rows. Each section is padded with zeros
// to a multiple of 128 rows, and each row to whole blocks. Weights that a kernel has to expand have
// pieces (pieces.h) in place of panels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/weights/pieces.h"
#include "base/portable.h"
#include "ops/weights.h"

namespace plait::cuda {

inline constexpr int kBlockBytes = 128;
inline constexpr int kPanelRows = 64;
inline constexpr int kPanelBytes = kPanelRows * kBlockBytes;
inline constexpr int kShuffledRows = 32;

// Where a row is stored, and which row is stored at a place. A thread's accumulators hold two of
// every eight stored rows; shuffled like this, those are eight neighbouring outputs of every 32.
PLAIT_HOST_DEVICE constexpr int shuffle_row(int row) {
  return (row & ~0x1e) | (row & 0x18) >> 2 | (row & 0x06) << 2;
}

// The offset of a byte within rows of 128 bytes that start on a multiple of 1,024.
PLAIT_HOST_DEVICE constexpr int swizzle(int row, int byte) {
  return row * kBlockBytes + (byte ^ (row % 8 * 16));
}

// What the tensor cores multiply.
enum class Operand : uint8_t { kBF16, kFP8, kInt8 };

// How rows become a product's input.
struct Coding {
  Operand type = Operand::kBF16;
  bool by_row = false;  // Otherwise in groups of 128.
  float scale = 0;      // Unless it comes from the row.
  int32_t zero = 0;

  static Coding of(const MatrixShape& shape) {
    if (!shape.quantizes_input()) return {};
    const bool fixed = shape.input.kind == InputRule::kStatic;
    return {shape.format == WeightFormat::kInt8Row ? Operand::kInt8 : Operand::kFP8,
            shape.format != WeightFormat::kFP8Block, fixed ? shape.input.scale : 0,
            fixed ? shape.input.zero : 0};
  }

  PLAIT_HOST_DEVICE bool bytes() const { return type != Operand::kBF16; }
  bool operator==(const Coding&) const = default;
};

// Narrow kernels are compiled for each, so that no format pays for another's code. BF16 weights can
// join any.
enum class Family : uint8_t { kBlockScaled, kRowScaled, kExpanded };

// What an output's sum still needs: the offset is subtracted, and then it is multiplied.
struct RowFactor {
  float scale = 1;
  int32_t offset = 0;
};

struct PackedMatrix {
  std::byte* elements = nullptr;
  // [sections, padded_rows / 128, blocks]. They are all 1 for kFP8Row, which then has kFP8Block's
  // inner loop.
  const float* scales = nullptr;
  const float* row_scales = nullptr;     // [sections, padded_rows], not shuffled.
  const int32_t* row_offsets = nullptr;  // Likewise: the input's zero times the row's sum.
  int blocks = 0;                        // Along K.
  int rows = 0;                          // Of a section.
  int padded_rows = 0;
  Coding input;
  PieceFormat pieces;
  bool expanded = false;
  bool gated = false;

  // Matrix::scales holds the three arrays, in that order.
  struct Words {
    size_t scales, row_scales, row_offsets;
  };

  static Words words_of(const MatrixShape& shape) {
    const size_t rows = size_t{1} * shape.sections() * round_up(shape.section_rows(), kScaleBlock);
    const Coding input = Coding::of(shape);
    const bool scaled = shape.format == WeightFormat::kFP8Block || input.type == Operand::kFP8;
    return {scaled ? round_up(rows / kScaleBlock * ceil_div(shape.cols, kScaleBlock), 4) : 0,
            has_row_scales(shape.format) ? rows : 0, input.zero != 0 ? rows : 0};
  }

  static PackedMatrix of(const Matrix& matrix) {
    const MatrixShape& shape = matrix.shape;
    const Words words = words_of(shape);
    const auto array = [&](size_t first, size_t count) {
      return count > 0 && matrix.scales ? static_cast<const float*>(matrix.scales.get()) + first
                                        : nullptr;
    };
    return {.elements = static_cast<std::byte*>(matrix.elements.get()),
            .scales = array(0, words.scales),
            .row_scales = array(words.scales, words.row_scales),
            .row_offsets = reinterpret_cast<const int32_t*>(
                array(words.scales + words.row_scales, words.row_offsets)),
            .blocks = ceil_div(shape.cols * bits_of(shape.format) / 8, kBlockBytes),
            .rows = shape.section_rows(),
            .padded_rows = round_up(shape.section_rows(), kScaleBlock),
            .input = Coding::of(shape),
            .pieces = PieceFormat::of(shape),
            .expanded = shape.format != WeightFormat::kBF16 && !shape.quantizes_input(),
            .gated = shape.gated};
  }

  Family family() const {
    return expanded ? Family::kExpanded : input.by_row ? Family::kRowScaled : Family::kBlockScaled;
  }

  PLAIT_HOST_DEVICE int sections_per_matrix() const { return gated ? 2 : 1; }
  PLAIT_HOST_DEVICE size_t section_bytes() const {
    return static_cast<size_t>(padded_rows / kStripRows) * blocks * pieces.bytes;
  }

  // The first block of a stored row. The row's next block is kPanelBytes further on.
  PLAIT_HOST_DEVICE std::byte* stored(int section, int row) const {
    const unsigned index = section * padded_rows + row;
    return elements + size_t{index / kPanelRows} * blocks * kPanelBytes +
           index % kPanelRows * kBlockBytes;
  }

  // Of expanded weights. A strip's pieces follow each other.
  PLAIT_HOST_DEVICE std::byte* piece(int section, int strip, int block) const {
    const unsigned index = section * (padded_rows / kStripRows) + strip;
    return elements + size_t{index * blocks + block} * pieces.bytes;
  }

  PLAIT_HOST_DEVICE const float* scales_of(int section, int row) const {
    return scales + static_cast<unsigned>(section * padded_rows + row) / kScaleBlock * blocks;
  }

  // For a row as the checkpoint counts.
  PLAIT_HOST_DEVICE RowFactor factor(int section, int row) const {
    if (row_scales == nullptr) return {pieces.format == WeightFormat::kMXFP4 ? kFP4Shortfall : 1};
    const int index = section * padded_rows + row;
    return {row_scales[index], row_offsets != nullptr ? row_offsets[index] : 0};
  }

  // Element [row, col] as the checkpoint counts. Eight elements from a multiple of 8 are together.
  PLAIT_HOST_DEVICE std::byte* element(int section, int row, int col) const {
    const int place = shuffle_row(row);
    if (expanded) {
      return piece(section, place / kStripRows, col / pieces.cols()) +
             pieces.element_offset(place % kStripRows, col % pieces.cols());
    }
    const int byte = col * (input.bytes() ? 1 : 2);
    return stored(section, place - place % 8) + size_t{kPanelBytes} * (byte / kBlockBytes) +
           swizzle(place % 8, byte % kBlockBytes);
  }
};

}  // namespace plait::cuda
