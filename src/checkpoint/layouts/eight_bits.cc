// FP8 and INT8. All but packed INT8 is used where it lies in the file.
#include <algorithm>
#include <cmath>

#include "base/format.h"
#include "checkpoint/layouts/layouts.h"

namespace plait {
namespace {

float scalar(const StoredTensor& tensor, DType dtype) {
  if (tensor.bytes.size() != size_of(dtype)) {
    refuse(tensor, str("has shape {}, where Plait needs one value", format_dims(tensor.dims)),
           kFormatCure);
  }
  return load_as_float(tensor.bytes.data(), dtype, 0);
}

int32_t input_zero(const StoredModule& module, const Scheme& scheme) {
  const std::string name = module.name + ".input_zero_point";
  const StoredTensor* tensor = module.files.take_if_present(name);
  if (tensor == nullptr && scheme.input_zero) tensor = &module.take(name, {1});  // Refuses it.
  if (tensor == nullptr || is_all_zero(*tensor)) return 0;
  const float zero = scalar(*tensor, require_dtype(*tensor, {DType::kI8, DType::kI32}));
  if (scheme.format != WeightFormat::kInt8Row || zero < -128 || zero > 127) {
    refuse(*tensor, str("holds {}, which is no zero point of such inputs", zero), kFormatCure);
  }
  return static_cast<int32_t>(zero);
}

InputRule input_rule(const StoredModule& module, WeightFormat format) {
  const Scheme scheme = module.scheme(format);
  if (scheme.input == InputRule::kBF16) {
    module.ignore_input_scales();
    return {.kind = InputRule::kBF16};
  }
  if (format == WeightFormat::kFP8Block) return {};
  const std::string name = module.name + ".input_scale";
  const StoredTensor* tensor = module.files.take_if_present(name);
  // transformers' spelling.
  if (tensor == nullptr) tensor = module.files.take_if_present(module.name + ".activation_scale");
  if (tensor == nullptr && scheme.input == InputRule::kDynamic) return {};
  if (tensor == nullptr) tensor = &module.take(name, {1});  // Refuses it.
  const float scale = scalar(*tensor, float_dtype(*tensor));
  if (!std::isnormal(scale) || scale < 0) {
    refuse(*tensor, str("holds {}", scale), "Use a release whose calibration reached this module.");
  }
  return {.kind = InputRule::kStatic, .scale = scale, .zero = input_zero(module, scheme)};
}

// Some writers store the zero points of symmetric weights.
void drop_zero_points(const StoredModule& module) {
  const StoredTensor* zeros = module.files.take_if_present(module.weight + "_zero_point");
  if (zeros != nullptr && !is_all_zero(*zeros)) {
    refuse(*zeros, "is not zero, and Plait runs only symmetric eight-bit weights", kFormatCure);
  }
}

MatrixShape shape_of(const StoredModule& module, const StoredTensor& elements,
                     WeightFormat format) {
  return {.format = format,
          .rows = module.rows,
          .cols = module.cols,
          .input = input_rule(module, format),
          .e5m2 = elements.dtype == DType::kF8E5M2};
}

WeightRows block_rows(const StoredModule& module, const StoredTensor& elements,
                      const StoredTensor& scales) {
  const DType scale_dtype = float_dtype(scales);
  const size_t scale_bytes = ceil_div(module.cols, kScaleBlock) * size_of(scale_dtype);
  return {
      .name = elements.name,
      .shape = shape_of(module, elements, WeightFormat::kFP8Block),
      .reader = [=, data = module.data(elements), blocks = module.data(scales),
                 dtype = *elements.dtype, cols = size_t{1} * module.cols](int first, int count) {
        return MatrixPart{.data = data + first * cols,
                          .dtype = dtype,
                          .rows = count,
                          .scales = blocks + first / kScaleBlock * scale_bytes,
                          .scale_dtype = scale_dtype};
      }};
}

// A small matrix's one scale is of either kind, and only its activations tell them apart.
bool has_blocks(const StoredModule& module, const StoredTensor* scales, const Dims& blocks) {
  const bool declared = module.declared.declares(WeightFormat::kFP8Block) &&
                        module.declared.scheme_of(module.name).format != WeightFormat::kFP8Row;
  if (scales == nullptr) return declared;
  Dims dims = blocks;
  if (module.stack > 0) dims.insert(dims.begin(), module.stack);
  return scales->dims == dims && (declared || blocks != Dims{1, 1});
}

}  // namespace

WeightRows fp8_or_int8_rows(const StoredModule& module, const StoredTensor& elements) {
  module.take(elements.name, {module.rows, module.cols});
  drop_zero_points(module);
  const bool integers = elements.dtype == DType::kI8;
  // Both are multiplied, whatever the name says.
  std::string scales = module.weight + "_scale";
  if (!integers && module.files.find(scales) == nullptr &&
      (module.declared.method == "fp8" || module.files.find(scales + "_inv") != nullptr)) {
    scales += "_inv";
  }
  const Dims blocks{ceil_div(module.rows, kScaleBlock), ceil_div(module.cols, kScaleBlock)};
  if (!integers && has_blocks(module, module.files.find(scales), blocks)) {
    return block_rows(module, elements, module.take(scales, blocks));
  }
  const RowScales row_scales(module, scales);
  return {.name = elements.name,
          .shape =
              shape_of(module, elements, integers ? WeightFormat::kInt8Row : WeightFormat::kFP8Row),
          .reader = [row_scales, data = module.data(elements), dtype = *elements.dtype,
                     cols = size_t{1} * module.cols](int first, int count) {
            MatrixPart part{.data = data + first * cols, .dtype = dtype, .rows = count};
            row_scales.read(first, part);
            return part;
          }};
}

// Each byte is the weight plus 128.
WeightRows packed_int8_rows(const StoredModule& module, const StoredTensor& elements) {
  module.take(elements.name, {module.rows, module.cols / 4});
  const RowScales row_scales(module, module.weight + "_scale");
  return {.name = elements.name,
          .shape = shape_of(module, elements, WeightFormat::kInt8Row),
          .reader =
              [row_scales, data = module.data(elements), cols = size_t{1} * module.cols](
                  int first, int count) {
                MatrixPart part{.dtype = DType::kI8, .rows = count};
                auto* bytes = allocate<uint8_t>(part, count * cols);
                std::transform(data + first * cols, data + (first + count) * cols, bytes,
                               [](uint8_t byte) { return byte ^ 0x80; });
                part.data = bytes;
                row_scales.read(first, part);
                return part;
              },
          .copies = true};
}

}  // namespace plait
