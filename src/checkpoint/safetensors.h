// The safetensors files of a model folder.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/dtype.h"
#include "checkpoint/mapped_file.h"

namespace plait {

using Dims = std::vector<int64_t>;

// "[2048, 512]"
std::string format_dims(const Dims& dims);

struct StoredTensor {
  std::string name;
  std::string dtype_name;
  std::optional<DType> dtype;  // Absent for a type that no op reads. Otherwise `bytes` fits `dims`.
  Dims dims;
  std::string_view bytes;
  const MappedFile* file = nullptr;
};

class Safetensors {
 public:
  // Maps model.safetensors, or else the shards that model.safetensors.index.json names, or else
  // every *.safetensors file. Reads only their headers. Throws ConfigError.
  explicit Safetensors(const std::string& folder);

  const std::string& folder() const { return folder_; }
  const std::deque<StoredTensor>& tensors() const { return tensors_; }
  // Null if there is none.
  const StoredTensor* find(std::string_view name) const;
  void release_pages() const;

 private:
  void add_shards(const std::string& index_path);
  void add_file(std::string path);

  std::string folder_;
  std::deque<MappedFile> files_;
  std::deque<StoredTensor> tensors_;
  std::unordered_map<std::string_view, const StoredTensor*> by_name_;
};

}  // namespace plait
