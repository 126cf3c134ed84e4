// The rows of a MatrixSource, stored or dummy, numbered through all its sections.
#pragma once

#include <cstdint>
#include <vector>

#include "ops/weights.h"

namespace plait::cpu {

class SourceRow {
 public:
  // Row `index` of the part, or of all the dummy weights if there is none.
  SourceRow(const MatrixSource& source, const MatrixPart* part, int64_t index)
      : source_(source), shape_(source.shape), part_(part), index_(index) {}

  // In the matrix's format: where they lie, or else made in `buffer`, which has room for BF16.
  const uint8_t* elements(uint16_t* buffer) const;
  float row_scale() const;
  float group_scale(int group) const;
  // That scale as it is stored, for the formats in which it is one byte.
  uint8_t group_code(int group) const;
  uint8_t zero(int group) const;

 private:
  void make_dummy(uint16_t* buffer) const;
  int64_t group_index(int group) const;

  const MatrixSource& source_;
  const MatrixShape& shape_;
  const MatrixPart* part_;
  int64_t index_;
};

class SourceRows {
 public:
  explicit SourceRows(const MatrixSource& source);

  SourceRow operator[](int64_t row) const;

 private:
  const MatrixSource& source_;
  std::vector<int64_t> ends_;
};

}  // namespace plait::cpu
