// Weights from safetensors files. A module's tensors decide its format: the lists of exempt modules
// in real configs name modules that do not exist, and leave out some that do.
#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "base/error.h"
#include "base/format.h"
#include "checkpoint/weight_source.h"

namespace plait {
namespace {

constexpr std::string_view kMismatchCure =
    "Check that config.json belongs to these weights, or download the model again.";
constexpr std::string_view kFormatCure = "Use the model's BF16 or block FP8 release.";

bool is_skipped(std::string_view name) {
  const auto starts = [&](std::string_view prefix) { return name.starts_with(prefix); };
  const auto ends = [&](std::string_view suffix) { return name.ends_with(suffix); };
  return starts("model.visual.") || starts("mtp.") ||  // The vision tower and the draft head.
         ends(".rotary_emb.inv_freq") ||               // Follows from config.json.
         ends(".k_scale") || ends(".v_scale");         // For an FP8 KV cache.
}

[[noreturn]] void refuse(const StoredTensor& tensor, std::string_view cause,
                         std::string_view cure) {
  throw ConfigError(str("Tensor {} in {} {}. {}", tensor.name, tensor.file->path(), cause, cure));
}

DType float_dtype(const StoredTensor& tensor) {
  if (tensor.dtype != DType::kBF16 && tensor.dtype != DType::kF16 && tensor.dtype != DType::kF32) {
    refuse(tensor, str("is {}, where Plait needs BF16, F16 or F32", tensor.dtype_name),
           kFormatCure);
  }
  return *tensor.dtype;
}

// Item `index` along the first axis of a stack, or the whole of a matrix.
const void* matrix_data(const StoredTensor& tensor, int index) {
  return tensor.bytes.data() + (index == 0 ? 0 : tensor.bytes.size() / tensor.dims[0] * index);
}

class StoredWeights : public WeightSource {
 public:
  StoredWeights(const std::string& folder, WeightFormat declared)
      : files_(folder), declared_(declared) {}

  bool has(const std::string& tensor) const override { return files_.find(tensor) != nullptr; }

  WeightRows linear(const std::string& module, int rows, int cols, Precision precision) override {
    const StoredTensor& tensor = take(module + ".weight", {rows, cols});
    if (precision == Precision::kFull) float_dtype(tensor);
    return matrix(tensor, 0);
  }

  std::vector<WeightRows> stack(const std::string& name, int count, int rows, int cols) override {
    const StoredTensor& tensor = take(name, {count, rows, cols});
    std::vector<WeightRows> matrices(count);
    for (int i = 0; i < count; ++i) matrices[i] = matrix(tensor, i);
    return matrices;
  }

  std::vector<float> values(const std::string& name, const Dims& dims, DummyRange) override {
    const StoredTensor& tensor = take(name, dims);
    const DType dtype = float_dtype(tensor);
    std::vector<float> values(tensor.bytes.size() / size_of(dtype));
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = load_as_float(tensor.bytes.data(), dtype, i);
      if (!std::isfinite(values[i])) {
        refuse(tensor, str("holds {}", values[i]), "The file is damaged: download it again.");
      }
    }
    return values;
  }

  void allow_copy(const std::string& name, const std::string& original) override {
    const StoredTensor* copy = files_.find(name);
    if (copy == nullptr || used_.contains(copy)) return;
    if (copy->bytes != take(original, copy->dims).bytes) {
      refuse(*copy, str("differs from {}, but config.json ties the two", original),
             "Set tie_word_embeddings to false to use both.");
    }
    used_.insert(copy);
  }

  void refuse_unused() const override {
    const auto unused = [&](const StoredTensor& tensor) {
      return !used_.contains(&tensor) && !is_skipped(tensor.name);
    };
    const auto first = std::ranges::find_if(files_.tensors(), unused);
    if (first == files_.tensors().end()) return;
    const auto others = std::ranges::count_if(files_.tensors(), unused) - 1;
    refuse(*first,
           str("has no place in the model that config.json describes{}",
               others > 0 ? str(", nor have {} others", others) : ""),
           kMismatchCure);
  }

  std::optional<uint64_t> dummy_seed(const std::string&) const override { return std::nullopt; }

 private:
  const StoredTensor& take(const std::string& name, const Dims& dims,
                           std::string_view cure = kMismatchCure) {
    const StoredTensor* tensor = files_.find(name);
    if (tensor == nullptr) {
      throw ConfigError(str("Tensor {} {} is missing from {}. {}", name, format_dims(dims),
                            files_.folder(), cure));
    }
    if (tensor->dims != dims) {
      refuse(*tensor,
             str("has shape {}, but config.json implies {}", format_dims(tensor->dims),
                 format_dims(dims)),
             cure);
    }
    used_.insert(tensor);
    return *tensor;
  }

  const StoredTensor& take_scales(const StoredTensor& weight) {
    if (declared_ != WeightFormat::kFP8Block) {
      refuse(weight, "is FP8, but config.json has no quantization_config", kMismatchCure);
    }
    Dims dims = weight.dims;
    for (size_t i = dims.size() - 2; i < dims.size(); ++i) dims[i] = ceil_div(dims[i], kScaleBlock);
    // Both are multiplied, whatever the name says. The first is compressed-tensors' spelling.
    const std::string name = weight.name + "_scale";
    return take(has(name) ? name : name + "_inv", dims,
                "FP8 weights need a scale for each 128x128 block: use a block FP8 release.");
  }

  WeightRows matrix(const StoredTensor& tensor, int index) {
    WeightRows rows{.name = tensor.name,
                    .cols = static_cast<int>(tensor.dims.back()),
                    .part = {.data = matrix_data(tensor, index),
                             .rows = static_cast<int>(tensor.dims[tensor.dims.size() - 2])}};
    if (tensor.dtype != DType::kF8E4M3) {
      rows.part.dtype = float_dtype(tensor);
      return rows;
    }
    const StoredTensor& scales = take_scales(tensor);
    rows.format = WeightFormat::kFP8Block;
    rows.part.dtype = DType::kF8E4M3;
    rows.part.scales = matrix_data(scales, index);
    rows.part.scale_dtype = float_dtype(scales);
    return rows;
  }

  Safetensors files_;
  WeightFormat declared_;
  std::unordered_set<const StoredTensor*> used_;
};

}  // namespace

std::unique_ptr<WeightSource> open_stored_weights(const std::string& folder,
                                                  const Quantization& declared) {
  return std::make_unique<StoredWeights>(folder, declared.format);
}

}  // namespace plait
