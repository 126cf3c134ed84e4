// DeepSeek's two layouts, FP8 in tiles and FP4 in groups, each with E8M0 scales in `.scale`.
#include "checkpoint/layouts/layouts.h"

namespace plait {

WeightRows microscaled_rows(const StoredModule& module, const StoredTensor& elements) {
  const bool nibbles = elements.dtype == DType::kI8;
  const MatrixShape shape{.format = nibbles ? WeightFormat::kMXFP4 : WeightFormat::kFP8Tile,
                          .rows = module.rows,
                          .cols = module.cols};
  const int64_t row_bytes = module.cols / (nibbles ? 2 : 1);
  const int64_t groups = ceil_div(module.cols, shape.scale_cols());
  module.take(elements.name, {module.rows, row_bytes});
  const StoredTensor& scales =
      module.take(module.name + ".scale", {ceil_div(module.rows, shape.scale_rows()), groups});
  require_dtype(scales, {DType::kE8M0, DType::kU8});
  return {.name = elements.name,
          .shape = shape,
          .reader = [=, data = module.data(elements), &scales](int first, int count) {
            const std::string_view codes = scales.bytes.substr(
                first / shape.scale_rows() * groups, ceil_div(count, shape.scale_rows()) * groups);
            if (codes.find('\xff') != std::string_view::npos)
              refuse(scales, "holds nan", kDamageCure);
            return MatrixPart{.data = data + first * row_bytes,
                              .dtype = nibbles ? DType::kU8 : DType::kF8E4M3,
                              .rows = count,
                              .scales = codes.data(),
                              .scale_dtype = DType::kE8M0};
          }};
}

}  // namespace plait
