// A checkpoint's tensors, and which of them the model has found a use for.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <unordered_set>

#include "checkpoint/safetensors.h"

namespace plait {

inline constexpr std::string_view kMismatchCure =
    "Check that config.json belongs to these weights, or download the model again.";
inline constexpr std::string_view kDamageCure = "The file is damaged: download it again.";
inline constexpr std::string_view kFormatCure =
    "Use the model's BF16 release, or one in a format that docs/quantization.md lists.";

// These throw ConfigError, with the tensor's name and file.
[[noreturn]] void refuse(const StoredTensor& tensor, std::string_view cause, std::string_view cure);
DType require_dtype(const StoredTensor& tensor, std::initializer_list<DType> allowed);
DType float_dtype(const StoredTensor& tensor);

bool is_all_zero(const StoredTensor& tensor);

class TensorStore : public Safetensors {
 public:
  using Safetensors::Safetensors;

  // Throws ConfigError unless it is there, with that shape.
  const StoredTensor& take(const std::string& name, const Dims& dims,
                           std::string_view cure = kMismatchCure);
  // Of any shape. Null if there is none.
  const StoredTensor* take_if_present(const std::string& name);
  bool taken(const StoredTensor& tensor) const { return taken_.contains(&tensor); }

 private:
  std::unordered_set<const StoredTensor*> taken_;
};

}  // namespace plait
