#include "checkpoint/tensor_store.h"

#include "base/error.h"
#include "base/format.h"

namespace plait {

void refuse(const StoredTensor& tensor, std::string_view cause, std::string_view cure) {
  throw ConfigError(str("Tensor {} in {} {}. {}", tensor.name, tensor.file->path(), cause, cure));
}

DType require_dtype(const StoredTensor& tensor, std::initializer_list<DType> allowed) {
  for (const DType dtype : allowed) {
    if (tensor.dtype == dtype) return dtype;
  }
  std::string names;
  for (const DType dtype : allowed)
    names += str("{}{}", names.empty() ? "" : " or ", name_of(dtype));
  refuse(tensor, str("is {}, where Plait needs {}", tensor.dtype_name, names), kFormatCure);
}

DType float_dtype(const StoredTensor& tensor) {
  return require_dtype(tensor, {DType::kBF16, DType::kF16, DType::kF32});
}

bool is_all_zero(const StoredTensor& tensor) {
  return tensor.bytes.find_first_not_of('\0') == std::string_view::npos;
}

const StoredTensor& TensorStore::take(const std::string& name, const Dims& dims,
                                      std::string_view cure) {
  const StoredTensor* tensor = take_if_present(name);
  if (tensor == nullptr) {
    throw ConfigError(
        str("Tensor {} {} is missing from {}. {}", name, format_dims(dims), folder(), cure));
  }
  if (tensor->dims != dims) {
    refuse(*tensor,
           str("has shape {}, but config.json implies {}", format_dims(tensor->dims),
               format_dims(dims)),
           cure);
  }
  return *tensor;
}

const StoredTensor* TensorStore::take_if_present(const std::string& name) {
  const StoredTensor* tensor = find(name);
  if (tensor != nullptr) taken_.insert(tensor);
  return tensor;
}

}  // namespace plait
