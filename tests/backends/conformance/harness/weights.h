// Random weights, as a checkpoint would hand them over.
#pragma once

#include <string>
#include <vector>

#include "ops/weights.h"

namespace plait::conformance {

// All that a case chooses about a matrix, apart from its size.
struct Format {
  const char* name = "bf16";  // In the names of cases.
  WeightFormat weights = WeightFormat::kBF16;
  InputRule input = {};
  int group = 0;  // kInt4: 0 is the whole row.
  bool zeros = false;
  DType stored = DType::kBF16;  // Elements for kBF16; scales for kFP8Block and kInt4.
  bool microscaled = false;
  bool e5m2 = false;

  MatrixShape shape(int count, int rows, int cols, bool gated = false) const;
  // The next width that the format allows.
  int cols(int wanted) const { return round_up(wanted, bits_of(weights) == 4 ? 32 : 8); }
  std::string named(const std::string& rest) const { return name + ("_" + rest); }

  constexpr Format stored_as(DType dtype) const {
    Format format = *this;
    format.stored = dtype;
    return format;
  }
};

// The cases' inputs reach about 3, so a few of them saturate under a static rule.
inline constexpr float kStaticRange = 2.5F;
inline constexpr InputRule kUnquantized{InputRule::kBF16};

inline constexpr Format kBF16;
inline constexpr Format kFP8{"fp8", WeightFormat::kFP8Block};
inline constexpr Format kFP8A16{"fp8_block_a16", WeightFormat::kFP8Block, kUnquantized};
inline constexpr Format kFP8Row{"fp8_row_dynamic", WeightFormat::kFP8Row};
inline constexpr Format kFP8RowStatic{
    "fp8_row_static", WeightFormat::kFP8Row, {InputRule::kStatic, kStaticRange / kE4M3Max}};
inline constexpr Format kFP8RowA16{"fp8_row_a16", WeightFormat::kFP8Row, kUnquantized};
inline constexpr Format kE5M2{.name = "e5m2", .weights = WeightFormat::kFP8Block, .e5m2 = true};
inline constexpr Format kE5M2RowA16{
    .name = "e5m2_row_a16", .weights = WeightFormat::kFP8Row, .input = kUnquantized, .e5m2 = true};
inline constexpr Format kInt8{"int8_dynamic", WeightFormat::kInt8Row};
inline constexpr Format kInt8Static{
    "int8_static", WeightFormat::kInt8Row, {InputRule::kStatic, kStaticRange / 127}};
inline constexpr Format kInt8StaticZero{
    "int8_static_zero", WeightFormat::kInt8Row, {InputRule::kStatic, kStaticRange / 127, -23}};
inline constexpr Format kInt8A16{"int8_a16", WeightFormat::kInt8Row, kUnquantized};
inline constexpr Format kInt4G32{"int4_g32", WeightFormat::kInt4, {}, 32};
inline constexpr Format kInt4G32Zeros{"int4_g32_zeros", WeightFormat::kInt4, {}, 32, true};
inline constexpr Format kInt4G64{"int4_g64_f16", WeightFormat::kInt4, {}, 64, false, DType::kF16};
inline constexpr Format kInt4G96Zeros{"int4_g96_zeros", WeightFormat::kInt4, {}, 96, true};
inline constexpr Format kInt4G128{"int4_g128", WeightFormat::kInt4, {}, 128};
inline constexpr Format kInt4G128Zeros{
    "int4_g128_zeros_f16", WeightFormat::kInt4, {}, 128, true, DType::kF16};
inline constexpr Format kInt4Row{"int4_channel_f32", WeightFormat::kInt4, {}, 0, false,
                                 DType::kF32};
inline constexpr Format kInt4RowZeros{"int4_channel_zeros", WeightFormat::kInt4, {}, 0, true};
inline constexpr Format kNVFP4{"nvfp4", WeightFormat::kNVFP4};
inline constexpr Format kMXFP4{"mxfp4", WeightFormat::kMXFP4};
// For the ops of ops/microscaled.h.
inline constexpr Format kMicroFP8{
    .name = "fp8", .weights = WeightFormat::kFP8Tile, .microscaled = true};
inline constexpr Format kMicroFP4{
    .name = "fp4", .weights = WeightFormat::kMXFP4, .microscaled = true};

// Those that get one common set of cases. kBF16 and kFP8 have their own.
inline constexpr Format kFormats[] = {
    kFP8A16,  kFP8Row,       kFP8RowStatic, kFP8RowA16, kInt8,         kInt8Static, kInt8StaticZero,
    kInt8A16, kInt4G32,      kInt4G32Zeros, kInt4G64,   kInt4G96Zeros, kInt4G128,   kInt4G128Zeros,
    kInt4Row, kInt4RowZeros, kNVFP4,        kMXFP4,     kE5M2,         kE5M2RowA16};
// Those that get a real model's sizes too.
inline constexpr Format kLargeFormats[] = {kFP8Row,   kFP8RowA16,    kInt8,  kInt8StaticZero,
                                           kInt4G128, kInt4G32Zeros, kNVFP4, kMXFP4};

// Inputs of about unit size give outputs of about unit size.
class Weights {
 public:
  // Small matrices come in several unaligned parts, as Format::stored, with every code and with
  // scales and zeros that differ. Large ones are dummy weights, which are made on the device.
  static Weights random(uint64_t seed, const MatrixShape& shape, DType stored = DType::kBF16);
  static Weights dummy(uint64_t seed, const MatrixShape& shape);
  // The values of `dummy`, written out from the formulas in ops/dummy.h.
  static Weights dummy_as_parts(uint64_t seed, const MatrixShape& shape);

  const MatrixSource& source() const { return source_; }

 private:
  MatrixSource source_;
};

}  // namespace plait::conformance
