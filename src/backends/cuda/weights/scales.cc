#include "backends/cuda/weights/scales.h"

#include <algorithm>
#include <span>

#include "backends/cuda/microscaled/packed.h"
#include "backends/cuda/weights/packed.h"
#include "base/error.h"
#include "base/format.h"
#include "ops/dummy.h"

namespace plait::cuda {
namespace {

void gather_block_scales(const MatrixSource& source, std::span<float> scales) {
  const bool stored = source.shape.format == WeightFormat::kFP8Block;
  std::ranges::fill(
      scales, stored && source.dummy ? dummy_scale(source.shape.format, source.dummy->limit) : 1);
  if (!stored) return;
  size_t next = 0;
  for (const MatrixPart& part : source.parts) {
    const size_t count =
        size_t{1} * ceil_div(source.shape.cols, kScaleBlock) * ceil_div(part.rows, kScaleBlock);
    PLAIT_CHECK(next + count <= scales.size());
    for (size_t i = 0; i < count; ++i)
      scales[next++] = load_as_float(part.scales, part.scale_dtype, i);
  }
}

void gather_row_scales(const MatrixSource& source, std::span<float> scales) {
  const MatrixShape& shape = source.shape;
  const float factor = shape.format == WeightFormat::kNVFP4 ? kFP4Shortfall : 1;
  if (source.dummy)
    std::ranges::fill(scales, factor * dummy_scale(shape.format, source.dummy->limit));
  const size_t rows = shape.section_rows();
  size_t first = 0;
  for (const MatrixPart& part : source.parts) {
    std::transform(part.row_scales, part.row_scales + part.rows,
                   &scales[first / rows * round_up(rows, kScaleBlock) + first % rows],
                   [&](float scale) { return factor * scale; });
    first += part.rows;
  }
}

}  // namespace

void check_byte_scales(const MatrixSource& source) {
  const MatrixShape& shape = source.shape;
  if (!shape.microscaled && shape.format != WeightFormat::kNVFP4 &&
      shape.format != WeightFormat::kMXFP4)
    return;
  // Negative scales, and NaN, lie beyond each.
  const bool mxfp4 = shape.format == WeightFormat::kMXFP4;
  const int most = shape.microscaled ? 254 - mx::scale_shift(mxfp4)
                   : mxfp4           ? kLargestE8M0
                                     : float_to_e4m3(kE4M3Max);
  for (const MatrixPart& part : source.parts) {
    const std::span bytes(
        static_cast<const uint8_t*>(part.scales),
        size_t{1} * part.rows / shape.scale_rows() * shape.cols / shape.scale_cols());
    uint8_t largest = 0;
    for (const uint8_t byte : bytes) largest = std::max(largest, byte);
    if (largest <= most) continue;
    throw ConfigError(
        str("An {} scale is stored as {}, and the CUDA kernels take up to {}. The "
            "checkpoint is probably damaged: download it again, or pass --device cpu.",
            name_of(shape.format), largest, most));
  }
}

std::vector<float> gather_scales(const MatrixSource& source) {
  check_byte_scales(source);
  const PackedMatrix::Words words = PackedMatrix::words_of(source.shape);
  std::vector<float> all(words.scales + words.row_scales + words.row_offsets);
  gather_block_scales(source, std::span(all).first(words.scales));
  if (words.row_scales > 0)
    gather_row_scales(source, std::span(all).subspan(words.scales, words.row_scales));
  return all;
}

}  // namespace plait::cuda
