#include "ops/weights.h"

namespace plait {

std::string_view name_of(WeightFormat format) {
  return format == WeightFormat::kBF16 ? "BF16" : "FP8 128x128";
}

uint64_t MatrixShape::bytes() const {
  const uint64_t elements = uint64_t{1} * count * rows * cols;
  if (format == WeightFormat::kBF16) return elements * size_of(DType::kBF16);
  return elements + sizeof(float) * sections() * ceil_div(section_rows(), kScaleBlock) *
                        ceil_div(cols, kScaleBlock);
}

}  // namespace plait
