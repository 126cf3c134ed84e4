// One forward pass over one batch.
#pragma once

#include <span>

#include "ops/backend.h"

namespace plait {

struct Pass {
  Backend& backend;
  const Batch& batch;
  const StateLayout& state;
};

// Where a pass leaves the outputs of some layers, side by side.
struct Taps {
  std::span<const int> layers;
  Tensor out;  // BF16 [rows, layers · hidden]
};

}  // namespace plait
