#include "checkpoint/layouts/layouts.h"

#include <algorithm>
#include <cmath>

#include "base/format.h"

namespace plait {
namespace {

WeightRows plain_rows(const StoredModule& module) {
  const StoredTensor& tensor = module.take(module.weight, {module.rows, module.cols});
  const DType dtype = float_dtype(tensor);
  return {.name = tensor.name,
          .shape = {.rows = module.rows, .cols = module.cols},
          .reader = [data = module.data(tensor), dtype, row_bytes = module.cols * size_of(dtype)](
                        int first, int count) {
            return MatrixPart{.data = data + first * row_bytes, .dtype = dtype, .rows = count};
          }};
}

// "Missing" would mislead if the weights are there under a name that is not known.
void refuse_unknown_layout(const StoredModule& module) {
  const std::string prefix = module.name + ".";
  const StoredTensor* largest = nullptr;
  for (const StoredTensor& tensor : module.files.tensors()) {
    if (!tensor.name.starts_with(prefix) || tensor.name.ends_with(".bias")) continue;
    if (largest == nullptr || tensor.bytes.size() > largest->bytes.size()) largest = &tensor;
  }
  if (largest == nullptr) return;
  refuse(*largest, str("is in no layout that Plait knows, and {} is missing", module.weight),
         kFormatCure);
}

// Two writers pack their integers in words, and one of those packs bytes as well as nibbles.
WeightRows word_rows(const StoredModule& module, const StoredTensor& elements) {
  require_dtype(elements, {DType::kI32});
  if (elements.name.ends_with(".qweight")) return gptq_or_awq_rows(module, elements);
  if (const StoredTensor* shape = module.files.take_if_present(module.weight + "_shape")) {
    const int64_t wide[] = {module.rows, module.cols};
    const int32_t narrow[] = {module.rows, module.cols};
    if (shape->bytes != std::string_view(reinterpret_cast<const char*>(wide), sizeof wide) &&
        shape->bytes != std::string_view(reinterpret_cast<const char*>(narrow), sizeof narrow)) {
      refuse(*shape,
             str("does not hold [{}, {}], as config.json implies", module.rows, module.cols),
             kMismatchCure);
    }
  }
  return elements.dims == Dims{module.rows, module.cols / 4} ? packed_int8_rows(module, elements)
                                                             : packed_int4_rows(module, elements);
}

}  // namespace

const StoredTensor& StoredModule::take(const std::string& tensor, Dims dims) const {
  if (stack > 0) dims.insert(dims.begin(), stack);
  return files.take(tensor, dims);
}

const uint8_t* StoredModule::data(const StoredTensor& tensor) const {
  return reinterpret_cast<const uint8_t*>(tensor.bytes.data()) +
         (stack > 0 ? tensor.bytes.size() / stack * index : 0);
}

void StoredModule::ignore_input_scales() const {
  for (const char* suffix : {".input_scale", ".input_zero_point", ".input_global_scale"}) {
    files.take_if_present(name + suffix);
  }
}

RowScales::RowScales(const StoredModule& module, const std::string& tensor, bool reciprocal)
    : tensor_(module.files.take_if_present(tensor)), reciprocal_(reciprocal) {
  if (tensor_ == nullptr) tensor_ = &module.take(tensor, {module.rows, 1});  // Refuses it.
  float_dtype(*tensor_);
  Dims dims = tensor_->dims;
  const bool stacked = module.stack > 0 && !dims.empty() && dims.front() == module.stack;
  if (stacked) dims.erase(dims.begin());
  while (!dims.empty() && dims.back() == 1) dims.pop_back();
  shared_ = dims.empty();
  if (stacked != (module.stack > 0) || (!shared_ && dims != Dims{module.rows})) {
    refuse(*tensor_,
           str("has shape {}, which is not a scale for the matrix, for each of its {} rows or, "
               "with FP8, for each 128x128 block",
               format_dims(tensor_->dims), module.rows),
           kFormatCure);
  }
  data_ = module.data(*tensor_);
}

void RowScales::read(int first, MatrixPart& part) const {
  auto* scales = allocate<float>(part, part.rows);
  for (int row = 0; row < part.rows; ++row) {
    const float stored = load_as_float(data_, *tensor_->dtype, shared_ ? 0 : first + row);
    scales[row] = reciprocal_ ? 1 / stored : stored;
    if (!std::isfinite(stored) || !std::isfinite(scales[row])) {
      refuse(*tensor_, str("holds {}", stored), kDamageCure);
    }
  }
  part.row_scales = scales;
}

WeightRows find_matrix(const StoredModule& module) {
  const StoredTensor* elements = module.files.find(module.weight);
  const bool packed = elements == nullptr;
  if (elements == nullptr) elements = module.files.find(module.weight + "_packed");
  if (elements == nullptr) elements = module.files.find(module.name + ".qweight");
  if (elements == nullptr) {
    refuse_unknown_layout(module);
    return plain_rows(module);  // Refuses it as missing.
  }
  const bool eight_bits = elements->dtype == DType::kF8E4M3 || elements->dtype == DType::kI8;
  const bool nibbles = elements->dtype == DType::kU8;
  const bool e5m2 = elements->dtype == DType::kF8E5M2;
  if (!packed && !eight_bits && !e5m2 && !nibbles) return plain_rows(module);
  if (!module.declared.quantizes_weights()) {
    refuse(
        *elements,
        str("is {}, but config.json has no quantization_config for weights", elements->dtype_name),
        kMismatchCure);
  }
  if (eight_bits && module.declared.declares(WeightFormat::kFP8Tile)) {
    return microscaled_rows(module, *elements);
  }
  if (nibbles) return fp4_rows(module, *elements);
  return packed ? word_rows(module, *elements) : fp8_or_int8_rows(module, *elements);
}

}  // namespace plait
