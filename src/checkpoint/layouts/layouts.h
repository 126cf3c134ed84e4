// The layouts in which writers store a matrix. A module's tensors decide which it has: the lists of
// exempt modules in real configs name modules that do not exist, and leave out some that do.
#pragma once

#include <cstdint>
#include <string>

#include "checkpoint/quantization.h"
#include "checkpoint/tensor_store.h"
#include "checkpoint/weight_rows.h"

namespace plait {

// A matrix to be found. Its scales are named after `weight`, and its other tensors after `name`.
struct StoredModule {
  TensorStore& files;
  const Quantization& declared;
  std::string name;
  std::string weight;
  int rows = 0;
  int cols = 0;
  int stack = 0;  // If not 0, its tensors have a first axis of this length,
  int index = 0;  // and this is its place along it.

  // These add the stack's axis, and take it away.
  const StoredTensor& take(const std::string& tensor, Dims dims) const;
  const uint8_t* data(const StoredTensor& tensor) const;

  Scheme scheme(WeightFormat format) const { return declared.scheme_of(name, format); }
  // Marks as used what only a quantisation of its input would need.
  void ignore_input_scales() const;
};

// One scale for each row, or one for them all.
class RowScales {
 public:
  RowScales(const StoredModule& module, const std::string& tensor, bool reciprocal = false);
  // Sets `part.row_scales`. Throws ConfigError for one that is not finite.
  void read(int first, MatrixPart& part) const;

 private:
  const StoredTensor* tensor_;
  const uint8_t* data_ = nullptr;
  bool shared_ = false;
  bool reciprocal_;
};

// Throws ConfigError if the tensors fit no layout.
WeightRows find_matrix(const StoredModule& module);

// What find_matrix chooses from. `elements` has been found but not checked.
WeightRows fp8_or_int8_rows(const StoredModule& module, const StoredTensor& elements);
WeightRows packed_int8_rows(const StoredModule& module, const StoredTensor& elements);
WeightRows packed_int4_rows(const StoredModule& module, const StoredTensor& elements);
WeightRows gptq_or_awq_rows(const StoredModule& module, const StoredTensor& elements);
WeightRows fp4_rows(const StoredModule& module, const StoredTensor& elements);
WeightRows microscaled_rows(const StoredModule& module, const StoredTensor& elements);

}  // namespace plait
