// Making safetensors files.
#pragma once

#include <map>
#include <string>

#include "checkpoint/safetensors.h"

namespace plait::test {

struct FilledTensor {
  Dims dims;
  DType dtype = DType::kBF16;
  char fill = 0;  // Every byte.
};

using Tensors = std::map<std::string, FilledTensor>;

inline std::string with_header(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

inline std::string tensor_file(const Tensors& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    const auto begin = static_cast<int64_t>(data.size());
    auto bytes = static_cast<int64_t>(size_of(tensor.dtype));
    for (const int64_t dim : tensor.dims) bytes *= dim;
    data.append(bytes, tensor.fill);
    header.append(",\"").append(name).append(R"(":{"dtype":")").append(name_of(tensor.dtype));
    header.append(R"(","shape":)").append(format_dims(tensor.dims));
    header.append(R"(,"data_offsets":)").append(format_dims({begin, begin + bytes})).append("}");
  }
  return with_header(header + "}", data);
}

}  // namespace plait::test
