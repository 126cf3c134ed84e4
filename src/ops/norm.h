// RMS normalisation: y = BF16(x / sqrt(mean(x²) + epsilon) ⊙ weight), rounded once.
#pragma once

#include "base/tensor.h"

namespace plait {

struct Norm {
  const float* weight = nullptr;  // On the device. A zero-centred norm has its 1 added at load.
  float epsilon = 0;
};

struct RmsNormArgs {
  Tensor x;  // BF16 [rows, width]; width is a multiple of 8.
  Norm norm;
  Tensor out;  // BF16, apart from x.
};

}  // namespace plait
