// Four-bit integers. compressed-tensors stores rows as MatrixPart has them; GPTQ and AWQ store the
// transpose. All three pack the zero points of eight rows in a word.
#include <algorithm>

#include "base/format.h"
#include "checkpoint/layouts/layouts.h"
#include "checkpoint/layouts/transpose.h"

namespace plait {
namespace {

// The number of groups does not give their size when the last is short, so the config comes first.
MatrixShape shape_of(const StoredModule& module, const std::string& scales, size_t group_axis) {
  const Scheme scheme = module.scheme(WeightFormat::kInt4);
  int group = scheme.group > 0 ? std::min(scheme.group, module.cols) : module.cols;
  const StoredTensor* found = module.files.find(scales);
  if (found != nullptr && found->dims.size() == 2) {
    const int64_t groups = found->dims[group_axis];
    if (groups > 0 && groups != ceil_div(module.cols, group) && module.cols % (32 * groups) == 0) {
      group = static_cast<int>(module.cols / groups);
    }
  }
  return {.format = WeightFormat::kInt4,
          .rows = module.rows,
          .cols = module.cols,
          .group = group,
          .zeros = scheme.zeros};
}

const StoredTensor& take_words(const StoredModule& module, const std::string& name,
                               const Dims& dims) {
  const StoredTensor& tensor = module.take(name, dims);
  require_dtype(tensor, {DType::kI32});
  return tensor;
}

const StoredTensor* take_order(const StoredModule& module, const std::string& name) {
  return module.files.find(name) != nullptr ? &take_words(module, name, {module.cols}) : nullptr;
}

// compressed-tensors fills one that it does not use with -1.
void require_regular(const StoredTensor* order, const MatrixShape& shape) {
  if (order == nullptr || order->bytes.find_first_not_of('\xff') == std::string_view::npos) return;
  for (int k = 0; k < shape.cols; ++k) {
    const int group = k / shape.group;
    if (load_as_float(order->bytes.data(), DType::kI32, k) == static_cast<float>(group)) continue;
    refuse(*order, "puts columns in groups out of order, which Plait does not run",
           "Use a release that was quantised without activation order, or with static groups.");
  }
}

struct PackedZeros {
  const StoredTensor* tensor = nullptr;
  size_t group_words = 0;  // From one group to the next.
  size_t row_words = 0;    // From eight rows to the next eight.
  bool awq = false;
  int offset = 0;

  // Those of symmetric weights are only checked: a wrong offset would shift every weight.
  void read(const MatrixShape& shape, int first, MatrixPart& part) const {
    if (tensor == nullptr) return;
    const size_t groups = ceil_div(shape.cols, shape.group);
    const auto* bytes = reinterpret_cast<const uint8_t*>(tensor->bytes.data());
    auto* const zeros = allocate<uint8_t>(part, part.rows * groups);
    uint8_t* out = zeros;
    for (int row = first; row < first + part.rows; ++row) {
      const int nibble = awq ? kAwqNibble[row % 8] : row % 8;
      const uint8_t* own = bytes + 4 * (row / 8 * row_words) + nibble / 2;
      for (size_t group = 0; group < groups; ++group) {
        *out++ = (own[4 * group * group_words] >> (nibble % 2 * 4) & 15) + offset;
      }
    }
    if (shape.zeros) {
      part.zeros = zeros;
    } else if (const uint8_t* odd = std::find_if(zeros, out, [](int z) { return z != kInt4Zero; });
               odd != out) {
      refuse(*tensor,
             str("gives a zero point of {}, but config.json declares symmetric weights, whose zero "
                 "is {}",
                 *odd, kInt4Zero),
             "Check its sym and checkpoint_format against the model's source.");
    }
  }
};

}  // namespace

WeightRows packed_int4_rows(const StoredModule& module, const StoredTensor& elements) {
  take_words(module, elements.name, {module.rows, module.cols / 8});
  module.ignore_input_scales();
  MatrixShape shape = shape_of(module, module.weight + "_scale", 1);
  const int64_t groups = ceil_div(module.cols, shape.group);
  const StoredTensor& scales = module.take(module.weight + "_scale", {module.rows, groups});
  const DType scale_dtype = float_dtype(scales);
  const StoredTensor* order = take_order(module, module.weight + "_g_idx");

  // Absent zero points are missed only if this very module is declared to have them.
  const std::string zeros_name = module.weight + "_zero_point";
  shape.zeros =
      module.files.find(zeros_name) != nullptr || module.declared.scheme_of(module.name).zeros;
  PackedZeros zeros{.group_words = 1, .row_words = static_cast<size_t>(groups)};
  if (shape.zeros)
    zeros.tensor = &take_words(module, zeros_name, {ceil_div(module.rows, 8), groups});

  return {.name = elements.name,
          .shape = shape,
          .reader = [=, data = module.data(elements), scale_data = module.data(scales)](int first,
                                                                                        int count) {
            require_regular(order, shape);
            MatrixPart part{.data = data + int64_t{first} * shape.cols / 2,
                            .dtype = DType::kU8,
                            .rows = count,
                            .scales = scale_data + first * groups * size_of(scale_dtype),
                            .scale_dtype = scale_dtype};
            zeros.read(shape, first, part);
            return part;
          }};
}

WeightRows gptq_or_awq_rows(const StoredModule& module, const StoredTensor& elements) {
  const Quantization& declared = module.declared;
  const int64_t row_words = ceil_div(module.rows, 8);
  const Dims awq_dims{module.cols, row_words};
  const bool awq = elements.dims == awq_dims;
  // Only its own writers say how a layout's zero points are to be read.
  if (awq ? declared.method != "awq" && declared.method != "auto-round"
          : !declared.gptq_zero_offset) {
    refuse(elements,
           str("has shape {}, which is not of a layout that quant_method {} has",
               format_dims(elements.dims), declared.method),
           kMismatchCure);
  }
  take_words(module, elements.name, awq ? awq_dims : Dims{module.cols / 8, module.rows});
  const MatrixShape shape = shape_of(module, module.name + ".scales", 0);
  const int groups = ceil_div(module.cols, shape.group);
  const StoredTensor& scales = module.take(module.name + ".scales", {groups, module.rows});
  const DType scale_dtype = float_dtype(scales);
  const StoredTensor* order = take_order(module, module.name + ".g_idx");
  const PackedZeros zeros{
      .tensor = &take_words(module, module.name + ".qzeros", {groups, row_words}),
      .group_words = static_cast<size_t>(row_words),
      .row_words = 1,
      .awq = awq,
      .offset = awq ? 0 : *declared.gptq_zero_offset};

  const auto read = [=, data = module.data(elements), scale_data = module.data(scales)](int first,
                                                                                        int count) {
    require_regular(order, shape);
    MatrixPart part{.dtype = DType::kU8, .rows = count, .scale_dtype = scale_dtype};
    auto* words = allocate<uint32_t>(part, size_t{1} * count * shape.cols / 8);
    if (awq) {
      transpose_awq({data, shape.cols, shape.rows, first, count}, words);
    } else {
      transpose({data, shape.cols / 8, shape.rows, first, count}, sizeof(uint32_t), words);
    }
    void* own_scales = allocate_bytes(part, size_of(scale_dtype) * count * groups);
    transpose({scale_data, groups, shape.rows, first, count}, size_of(scale_dtype), own_scales);
    part.data = words;
    part.scales = own_scales;
    zeros.read(shape, first, part);
    return part;
  };
  return {.name = elements.name, .shape = shape, .reader = read, .copies = true};
}

}  // namespace plait
