#include "checkpoint/weight_source.h"

#include "base/error.h"
#include "base/format.h"

namespace plait {
namespace {

const void* advance(const void* data, DType dtype, int64_t elements) {
  if (data == nullptr) return nullptr;
  return static_cast<const std::byte*>(data) + elements * size_of(dtype);
}

}  // namespace

WeightRows WeightRows::slice(int first, int count) const {
  PLAIT_CHECK(first >= 0 && count > 0 && first + count <= part.rows);
  if (format == WeightFormat::kFP8Block && first % kScaleBlock != 0) {
    throw ConfigError(
        str("Tensor {} has to be split at row {}, inside a block of {} rows that share FP8 scales. "
            "Use a checkpoint that leaves it unquantised.",
            name, first, kScaleBlock));
  }
  WeightRows rows = *this;
  rows.part.rows = count;
  rows.part.data = advance(part.data, part.dtype, int64_t{first} * cols);
  rows.part.scales = advance(part.scales, part.scale_dtype,
                             int64_t{first / kScaleBlock} * ceil_div(cols, kScaleBlock));
  return rows;
}

}  // namespace plait
