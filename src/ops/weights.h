// Weight formats: what a checkpoint hands to a back end, and what the back end hands to a model.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.h"
#include "base/portable.h"
#include "ops/device.h"

namespace plait {

// Element type and scale layout. A weight W[n,k] is its element times the scales that cover it.
enum class WeightFormat : uint8_t {
  kBF16,      // F16 and F32 sources are rounded to it at load.
  kFP8Block,  // E4M3, with a scale for each kScaleBlock × kScaleBlock block.
  kFP8Row,    // E4M3, with a scale for each row.
  kInt8Row,   // Signed bytes, with a scale for each row.
  kFP8Tile,   // E4M3, with an E8M0 scale for each kScaleTile × kScaleTile tile.
  kInt4,      // u − zero for u in 0..15, with a scale and a zero for each group of a row.
  kNVFP4,     // E2M1, with an E4M3 scale for each 16 of a row, and a scale for each row.
  kMXFP4,     // E2M1, with an E8M0 scale for each 32 of a row.
};

inline constexpr int kScaleBlock = 128;
inline constexpr int kScaleTile = 32;
inline constexpr int kInt4Zero = 8;  // Where none are stored.

constexpr int bits_of(WeightFormat format) {
  return format == WeightFormat::kBF16 ? 16 : format < WeightFormat::kInt4 ? 8 : 4;
}

constexpr bool has_row_scales(WeightFormat format) {
  return format == WeightFormat::kFP8Row || format == WeightFormat::kInt8Row ||
         format == WeightFormat::kNVFP4;
}

std::string_view name_of(WeightFormat format);

// How an eight-bit matrix takes its input; all others take it as it is. See ops/linear.h.
struct InputRule {
  enum Kind : uint8_t {
    kDynamic,  // Quantised, with scales from the input itself.
    kStatic,   // Quantised with `scale` and `zero`. Not for kFP8Block.
    kBF16,     // Not quantised.
  };

  Kind kind = kDynamic;
  float scale = 0;
  int32_t zero = 0;  // For kInt8Row alone.

  bool operator==(const InputRule&) const = default;
};

// `count` matrices [rows, cols], one for each expert. `cols` is a multiple of 8, and of 32 with
// four bits.
struct MatrixShape {
  WeightFormat format = WeightFormat::kBF16;
  int count = 1;
  int rows = 0;
  int cols = 0;
  bool gated = false;  // Each matrix is rows / 2 gate rows, then as many up rows.
  InputRule input = {};
  int group = 0;       // kInt4: a multiple of 32. A row's last group may be short.
  bool zeros = false;  // kInt4: whether they are stored.
  // For the ops of ops/microscaled.h and no others: kFP8Tile, which always is, or kMXFP4. Both
  // sides are multiples of 32.
  bool microscaled = false;
  bool e5m2 = false;  // kFP8Block and kFP8Row: the elements are E5M2. Inputs still become E4M3.

  // A section is a whole matrix, or one half of a gated one. Scale blocks start anew in each.
  int sections() const { return count * (gated ? 2 : 1); }
  int section_rows() const { return gated ? rows / 2 : rows; }
  bool quantizes_input() const {
    return bits_of(format) == 8 && input.kind != InputRule::kBF16 && !microscaled;
  }
  // The columns that one of MatrixPart::scales covers, or 0 if the format has none.
  int scale_cols() const;
  int scale_rows() const {
    return format == WeightFormat::kFP8Block  ? kScaleBlock
           : format == WeightFormat::kFP8Tile ? kScaleTile
                                              : 1;
  }
  // Of the elements and scales, without a back end's padding. A kInt4 scale counts as two bytes,
  // and so does a zero.
  uint64_t bytes() const;
};

// For people: "INT8 per channel, INT8 activations per token".
std::string describe_format(const MatrixShape& shape);

// Consecutive dense rows in host memory, usually a mapped file. Only `row_scales` is aligned.
struct MatrixPart {
  // Four-bit elements are kU8, two to a byte, with the even column in the low half.
  const void* data = nullptr;
  DType dtype = DType::kBF16;
  int rows = 0;
  // [⌈rows / scale_rows⌉, ⌈cols / scale_cols⌉]
  const void* scales = nullptr;
  DType scale_dtype = DType::kF32;
  const float* row_scales = nullptr;  // [rows]
  const uint8_t* zeros = nullptr;     // Shaped like the scales, from 0 to 16.
  std::shared_ptr<const void> owner;  // Of whatever above is not in a mapped file.
};

// Seeded weights within about ±limit. ops/dummy.h has the formulas.
struct DummyWeights {
  uint64_t seed = 0;
  float limit = 0;
};

// The parts, in order, are the rows of all sections. No part spans two sections, and each
// starts on a multiple of scale_rows within its section. They are read only during the load.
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
