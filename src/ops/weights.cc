#include "ops/weights.h"

#include <array>

#include "base/format.h"

namespace plait {

std::string_view name_of(WeightFormat format) {
  constexpr std::array<std::string_view, 8> kNames{
      "BF16",      "FP8 128x128", "FP8 per channel", "INT8 per channel",
      "FP8 32x32", "INT4",        "NVFP4",           "MXFP4"};
  return kNames.at(static_cast<size_t>(format));
}

int MatrixShape::scale_cols() const {
  switch (format) {
    case WeightFormat::kFP8Block:
      return kScaleBlock;
    case WeightFormat::kInt4:
      return group;
    case WeightFormat::kNVFP4:
      return 16;
    case WeightFormat::kFP8Tile:
    case WeightFormat::kMXFP4:
      return 32;
    default:
      return 0;
  }
}

uint64_t MatrixShape::bytes() const {
  const uint64_t all_rows = uint64_t{1} * count * rows;
  const uint64_t bytes =
      all_rows * cols * bits_of(format) / 8 + (has_row_scales(format) ? 4 * all_rows : 0);
  if (scale_cols() == 0) return bytes;
  const uint64_t groups = ceil_div(cols, scale_cols());
  if (format == WeightFormat::kFP8Block) {
    return bytes + 4 * groups * sections() * ceil_div(section_rows(), kScaleBlock);
  }
  return bytes + all_rows / scale_rows() * groups *
                     (format != WeightFormat::kInt4 ? 1
                      : zeros                       ? 4
                                                    : 2);
}

std::string describe_format(const MatrixShape& shape) {
  std::string text(name_of(shape.format));
  if (shape.format == WeightFormat::kBF16 || shape.microscaled) return text;
  if (shape.e5m2) text += " in E5M2";
  if (shape.format == WeightFormat::kInt4) {
    text += shape.group >= shape.cols ? " per channel" : str(" in groups of {}", shape.group);
    if (shape.zeros) text += " with zero points";
  }
  if (!shape.quantizes_input()) return text + ", BF16 activations";
  return str("{}, {} activations {}", text, shape.format == WeightFormat::kInt8Row ? "INT8" : "FP8",
             shape.input.kind == InputRule::kStatic    ? "with a static scale"
             : shape.format == WeightFormat::kFP8Block ? "in groups of 128"
                                                       : "per token");
}

}  // namespace plait
