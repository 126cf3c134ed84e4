// Whole tensors, for a safetensors file.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "base/tensor.h"

namespace plait::trace {

class Dump {
 public:
  bool empty() const { return header_.empty(); }

  // Copies rows from the host's memory, and returns their name: `stem` and a count from 0.
  std::string add(const std::string& stem, const Tensor& rows);
  // Returns the file's size, or after a warning 0.
  uint64_t save(const std::filesystem::path& path) const;

 private:
  std::map<std::string, int> uses_;
  std::string header_;
  std::string data_;
};

}  // namespace plait::trace
