// Weight formats: what a checkpoint hands to a back end, and what the back end hands to a model.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "base/dtype.h"
#include "base/hash.h"
#include "ops/device.h"

namespace plait {

// Element type, scale layout and activation rule. ops/linear.h gives each one's arithmetic.
enum class WeightFormat : uint8_t {
  kBF16,      // F16 and F32 sources are rounded to it at load.
  kFP8Block,  // E4M3, with a scale for each kScaleBlock × kScaleBlock block.
};

inline constexpr int kScaleBlock = 128;

std::string_view name_of(WeightFormat format);

// `count` matrices [rows, cols], one for each expert. `cols` is a multiple of 8.
struct MatrixShape {
  WeightFormat format = WeightFormat::kBF16;
  int count = 1;
  int rows = 0;
  int cols = 0;
  bool gated = false;  // Each matrix is rows / 2 gate rows, then as many up rows.

  // A section is a whole matrix, or one half of a gated one. Scale blocks start anew in each.
  int sections() const { return count * (gated ? 2 : 1); }
  int section_rows() const { return gated ? rows / 2 : rows; }
  // Of the elements and scales, without a back end's padding.
  uint64_t bytes() const;
};

// Consecutive dense rows in host memory, usually a mapped file. They need not be aligned.
struct MatrixPart {
  const void* data = nullptr;
  DType dtype = DType::kBF16;
  int rows = 0;
  const void* scales = nullptr;  // kFP8Block: [⌈rows / 128⌉, ⌈cols / 128⌉], multiplied.
  DType scale_dtype = DType::kF32;
};

// Seeded weights, uniform around zero. Element i of all the matrices, in row-major order, is
//   kBF16:      BF16(dummy_unit(seed, i) · limit)
//   kFP8Block:  E4M3(dummy_unit(seed, i) · 448), and every scale is limit / 448.
struct DummyWeights {
  uint64_t seed = 0;
  float limit = 0;
};

PLAIT_HOST_DEVICE constexpr float dummy_unit(uint64_t seed, uint64_t index) {
  return 2 * unit_interval(keyed_bits(seed, index)) - 1;
}

// The parts, in order, are the rows of all sections. No part spans two sections, and a kFP8Block
// part starts on a multiple of 128 rows within its section. They are read only during the load.
struct MatrixSource {
  MatrixShape shape;
  std::vector<MatrixPart> parts;
  std::optional<DummyWeights> dummy;  // In place of parts.
};

// Loaded weights, in a layout that only their back end knows.
struct Matrix {
  MatrixShape shape;
  Buffer elements;
  Buffer scales;
};

}  // namespace plait
