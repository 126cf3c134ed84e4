// The layout of weights that are expanded to BF16 inside a kernel: four-bit ones, and eight-bit
// ones whose input is not quantised.
//
// A piece is 128 bytes of each of 16 stored rows, in the order in which a warp's lanes feed them to
// mma.sync, and then the scales of its groups. A step is 32 columns. In each, lane 4g + t has the
// eight columns from 8t on, of rows g and g + 8. The elements come in four runs of 512 bytes, in
// which a lane has 16: one step of eight-bit ones, or two steps of four-bit ones.
#pragma once

#include <cstdint>

#include "base/portable.h"
#include "ops/weights.h"

namespace plait::cuda {

inline constexpr int kStripRows = 16;
inline constexpr int kPieceElementBytes = kStripRows * 128;
inline constexpr int kStepCols = 32;
inline constexpr int kWideGroupShift = 2;

// Rows of an input in shared memory are this much further apart than they are long, so that two
// of them lie in different banks.
inline constexpr int kInputPadBytes = 64;

// E2M1 is expanded to its value over this, which keeps any scale within BF16's range.
inline constexpr float kFP4Shortfall = 256;
inline constexpr int kFP4ScaleExponent = 118;
inline constexpr int kLargestE8M0 = 254 - kFP4ScaleExponent;

struct PieceFormat {
  WeightFormat format = WeightFormat::kBF16;
  bool zeros = false;
  uint8_t group_shift = 0;  // kInt4: a stored scale covers 2^group_shift steps.
  int bytes = kPieceElementBytes;

  static PieceFormat of(const MatrixShape& shape) {
    PieceFormat pieces{.format = shape.format, .zeros = shape.zeros};
    if (shape.format == WeightFormat::kInt4) {
      const auto divides = [&](int cols) {
        return shape.group % cols == 0 || shape.group >= shape.cols;
      };
      pieces.group_shift = divides(128) ? kWideGroupShift : divides(64) ? 1 : 0;
      pieces.bytes += pieces.int4_scale_bytes() * (shape.zeros ? 2 : 1);
    } else if (bits_of(shape.format) == 4) {
      pieces.bytes += kStripRows * pieces.cols() / pieces.scale_cols();
    }
    return pieces;
  }

  PLAIT_HOST_DEVICE bool nibbles() const { return format >= WeightFormat::kInt4; }
  PLAIT_HOST_DEVICE int cols() const { return nibbles() ? 256 : 128; }
  PLAIT_HOST_DEVICE int scale_cols() const {
    return format == WeightFormat::kNVFP4 ? 16 : kStepCols << group_shift;
  }
  PLAIT_HOST_DEVICE int int4_scale_bytes() const { return 256 >> group_shift; }

  // Of the eight elements from `col` on.
  PLAIT_HOST_DEVICE int element_offset(int row, int col) const {
    const int step = col / kStepCols;
    const int lane = row % 8 * 4 + col % kStepCols / 8;
    return 16 * lane +
           (nibbles() ? step / 2 * 512 + step % 2 * 8 + row / 8 * 4 : step * 512 + row / 8 * 8);
  }

  // The scales of rows g and g + 8 lie together. kInt4's are BF16, and its zeros follow in the same
  // order, as BF16(128 + zero). kNVFP4's are as stored. kMXFP4's have kFP4ScaleExponent added.
  PLAIT_HOST_DEVICE int scale_offset(int row, int group) const {
    const int pair = format == WeightFormat::kNVFP4 ? (group / 2 * 8 + row % 8) * 2 + group % 2
                                                    : group * 8 + row % 8;
    return kPieceElementBytes + (2 * pair + row / 8) * (format == WeightFormat::kInt4 ? 2 : 1);
  }
};

}  // namespace plait::cuda
