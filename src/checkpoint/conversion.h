// Changing the format of weights as they are read.
#pragma once

#include "checkpoint/weight_rows.h"

namespace plait {

// The same weights, rounded to the nearest in `format`: kBF16, or kFP8Row or kInt8Row with each
// row's largest magnitude at the top of the range, and dynamic activations.
WeightRows convert(const WeightRows& rows, WeightFormat format);

}  // namespace plait
