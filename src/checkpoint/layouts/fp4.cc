// NVFP4 and MXFP4, which every writer stores as MatrixPart has them.
#include <optional>

#include "checkpoint/layouts/layouts.h"

namespace plait {

WeightRows fp4_rows(const StoredModule& module, const StoredTensor& elements) {
  module.take(elements.name, {module.rows, module.cols / 2});
  module.ignore_input_scales();
  const std::string name = module.weight + "_scale";
  const StoredTensor* found = module.files.find(name);
  const bool nvidia = found != nullptr ? found->dtype == DType::kF8E4M3
                                       : module.declared.declares(WeightFormat::kNVFP4);
  const MatrixShape shape{.format = nvidia ? WeightFormat::kNVFP4 : WeightFormat::kMXFP4,
                          .rows = module.rows,
                          .cols = module.cols};
  const int64_t groups = ceil_div(module.cols, shape.scale_cols());
  const StoredTensor& scales = module.take(name, {module.rows, groups});
  require_dtype(scales, {DType::kF8E4M3, DType::kU8, DType::kE8M0});

  std::optional<RowScales> global;
  if (nvidia) {
    // compressed-tensors divides by its scalar, and ModelOpt multiplies.
    const bool divides = elements.name != module.weight;
    global.emplace(module, module.weight + (divides ? "_global_scale" : "_scale_2"), divides);
  }
  return {.name = elements.name,
          .shape = shape,
          .reader = [global, groups, data = module.data(elements), codes = module.data(scales),
                     row_bytes = int64_t{module.cols} / 2](int first, int count) {
            MatrixPart part{.data = data + first * row_bytes,
                            .dtype = DType::kU8,
                            .rows = count,
                            .scales = codes + first * groups,
                            .scale_dtype = global ? DType::kF8E4M3 : DType::kE8M0};
            if (global) global->read(first, part);
            return part;
          }};
}

}  // namespace plait
