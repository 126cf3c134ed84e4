// How matrices lie on the GPU: as the tensor cores read them from shared memory, so that a kernel
// fetches them with plain contiguous copies.
//
// A row is cut into blocks of 128 bytes. A panel is one such block of 64 rows, with the 128-byte
// swizzle. Panels follow each other along K, then down the rows. Each section is padded with zeros
// to a multiple of 128 rows, and each row to whole blocks.
#pragma once

#include <cstddef>
#include <cstdint>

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

struct PackedMatrix {
  std::byte* elements = nullptr;
  const float* scales = nullptr;  // [sections, padded_rows / 128, blocks]
  int blocks = 0;                 // Along K.
  int rows = 0;                   // Of a section.
  int padded_rows = 0;
  bool fp8 = false;
  bool gated = false;

  static PackedMatrix of(const Matrix& matrix) {
    const MatrixShape& shape = matrix.shape;
    const bool fp8 = shape.format == WeightFormat::kFP8Block;
    return {.elements = static_cast<std::byte*>(matrix.elements.get()),
            .scales = static_cast<const float*>(matrix.scales.get()),
            .blocks = ceil_div(shape.cols * (fp8 ? 1 : 2), kBlockBytes),
            .rows = shape.section_rows(),
            .padded_rows = round_up(shape.section_rows(), kScaleBlock),
            .fp8 = fp8,
            .gated = shape.gated};
  }

  PLAIT_HOST_DEVICE int sections_per_matrix() const { return gated ? 2 : 1; }
  PLAIT_HOST_DEVICE size_t section_bytes() const {
    return static_cast<size_t>(padded_rows) * blocks * kBlockBytes;
  }

  // The first block of a stored row. The row's next block is kPanelBytes further on.
  PLAIT_HOST_DEVICE std::byte* stored(int section, int row) const {
    const unsigned index = section * padded_rows + row;
    return elements + size_t{index / kPanelRows} * blocks * kPanelBytes +
           index % kPanelRows * kBlockBytes;
  }

  PLAIT_HOST_DEVICE const float* scales_of(int section, int row) const {
    return scales + static_cast<unsigned>(section * padded_rows + row) / kScaleBlock * blocks;
  }

  // Element [row, col] as the checkpoint counts. Eight elements from a multiple of 8 are together.
  PLAIT_HOST_DEVICE std::byte* element(int section, int row, int col) const {
    const int place = shuffle_row(row);
    const int byte = col * (fp8 ? 1 : 2);
    return stored(section, place - place % 8) + size_t{kPanelBytes} * (byte / kBlockBytes) +
           swizzle(place % 8, byte % kBlockBytes);
  }
};

}  // namespace plait::cuda
