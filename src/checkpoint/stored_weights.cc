// Weights from safetensors files.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "base/format.h"
#include "checkpoint/cache_scales.h"
#include "checkpoint/layouts/layouts.h"
#include "checkpoint/weight_source.h"

namespace plait {
namespace {

bool is_skipped(std::string_view name) {
  const auto starts = [&](std::string_view prefix) { return name.starts_with(prefix); };
  const auto ends = [&](std::string_view suffix) { return name.ends_with(suffix); };
  const bool vision = starts("model.visual.") || starts("vision.") || starts("aligner.") ||
                      starts("image_") || ends(".bias_vl");
  return vision || starts("mtp.") ||      // An optional head.
         ends(".rotary_emb.inv_freq") ||  // Follows from config.json.
         is_cache_scale(name);            // Only an FP8 KV cache asks for them.
}

// AutoGPTQ gave every module a bias.
bool is_idle_bias(const StoredTensor& tensor, const Safetensors& files) {
  const std::string& name = tensor.name;
  return name.ends_with(".bias") && is_all_zero(tensor) &&
         files.find(name.substr(0, name.rfind('.')) + ".qweight") != nullptr;
}

class StoredWeights : public WeightSource {
 public:
  StoredWeights(const std::string& folder, Quantization declared)
      : files_(folder), declared_(std::move(declared)) {}

  bool has(const std::string& tensor) const override { return files_.find(tensor) != nullptr; }
  Dims dims(const std::string& tensor) const override { return files_.find(tensor)->dims; }

  WeightRows linear(const std::string& module, int rows, int cols, Precision) override {
    return find_matrix({files_, declared_, module, module + ".weight", rows, cols});
  }

  std::vector<WeightRows> stack(const std::string& name, int count, int rows, int cols) override {
    std::vector<WeightRows> matrices(count);
    for (int i = 0; i < count; ++i) {
      matrices[i] = find_matrix({files_, declared_, name, name, rows, cols, count, i});
    }
    return matrices;
  }

  std::vector<float> values(const std::string& name, const Dims& dims, DummyRange) override {
    const StoredTensor& tensor = files_.take(name, dims);
    const DType dtype = float_dtype(tensor);
    std::vector<float> values(tensor.bytes.size() / size_of(dtype));
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = load_as_float(tensor.bytes.data(), dtype, i);
      if (!std::isfinite(values[i])) {
        refuse(tensor, str("holds {}", values[i]), kDamageCure);
      }
    }
    return values;
  }

  std::vector<int64_t> integers(const std::string& name, int count) override {
    const StoredTensor& tensor = files_.take(name, {count});
    std::vector<int64_t> values(count);
    if (tensor.dtype_name != "I64" || tensor.bytes.size() != std::span(values).size_bytes()) {
      refuse(tensor,
             str("is {} bytes of {}, where Plait needs {} I64", tensor.bytes.size(),
                 tensor.dtype_name, count),
             kFormatCure);
    }
    std::memcpy(values.data(), tensor.bytes.data(), tensor.bytes.size());
    return values;
  }

  // It gets a mapping of its own, which outlives the loader and keeps its pages.
  TableOpener table(const std::string& name, const Dims& dims, DType dtype) override {
    const StoredTensor& tensor = files_.take(name, dims);
    require_dtype(tensor, {dtype});
    return [&tensor] {
      const auto file = std::make_shared<MappedFile>(tensor.file->path());
      if (file->bytes().size() != tensor.file->bytes().size()) {
        refuse(tensor, "has changed during the load", "Start again once the file is whole.");
      }
      file->expect_scattered_reads();
      const char* data = file->bytes().data() + (tensor.bytes.data() - tensor.file->bytes().data());
      return std::shared_ptr<const std::byte>(file, reinterpret_cast<const std::byte*>(data));
    };
  }

  void skip(const std::string& name) override { files_.take_if_present(name); }

  void allow_copy(const std::string& name, const std::string& original) override {
    const StoredTensor* copy = files_.find(name);
    if (copy == nullptr || files_.taken(*copy)) return;
    if (copy->bytes != files_.take(original, copy->dims).bytes) {
      refuse(*copy, str("differs from {}, but config.json ties the two", original),
             "Set tie_word_embeddings to false to use both.");
    }
    files_.take_if_present(name);
  }

  void refuse_unused() const override {
    const auto unused = [&](const StoredTensor& tensor) {
      return !files_.taken(tensor) && !is_skipped(tensor.name) && !is_idle_bias(tensor, files_);
    };
    const auto first = std::ranges::find_if(files_.tensors(), unused);
    if (first == files_.tensors().end()) return;
    const auto others = std::ranges::count_if(files_.tensors(), unused) - 1;
    refuse(*first,
           str("has no place in the model that config.json describes{}",
               others > 0 ? str(", nor have {} others", others) : ""),
           kMismatchCure);
  }

  void release_pages() const override { files_.release_pages(); }

  std::optional<uint64_t> dummy_seed(const std::string&) const override { return std::nullopt; }

 private:
  TensorStore files_;
  Quantization declared_;
};

}  // namespace

std::unique_ptr<WeightSource> open_stored_weights(const std::string& folder,
                                                  const Quantization& declared) {
  return std::make_unique<StoredWeights>(folder, declared);
}

}  // namespace plait
