// Random weights, as a checkpoint would hand them over.
#pragma once

#include <vector>

#include "ops/weights.h"

namespace plait::conformance {

// Inputs of about unit size give outputs of about unit size.
class Weights {
 public:
  // Small matrices come in several unaligned parts, as `stored` (elements for kBF16, scales for
  // kFP8Block), with scales that differ. Large ones are dummy weights, which are made on the
  // device.
  static Weights random(uint64_t seed, const MatrixShape& shape, DType stored = DType::kBF16);
  static Weights dummy(uint64_t seed, const MatrixShape& shape);
  // The values of `dummy`, written out from the formula in ops/weights.h.
  static Weights dummy_as_parts(uint64_t seed, const MatrixShape& shape);

  const MatrixSource& source() const { return source_; }

 private:
  void add_parts(uint64_t seed, DType stored, bool vary_scales);
  const void* keep(const std::vector<float>& values, DType dtype);

  MatrixSource source_;
  std::vector<Buffer> storage_;
};

}  // namespace plait::conformance
