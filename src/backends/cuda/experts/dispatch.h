// The kernels around the experts' products. Slot s of row r is output row r · slots + s of those.
#pragma once

#include "backends/cuda/matmul/product.h"
#include "ops/experts.h"

namespace plait::cuda {

// Routes if there are logits, and otherwise reads the ids. Then adds each slot to its expert's
// list, if there are lists, whose counts must be zero. They are for the experts from `first` on.
void dispatch(Queue& queue, const RouteArgs& args, const ExpertLists& lists, int first = 0);

// Adds up the slots' results, into the residual.
void add_slots(Queue& queue, const Tensor& y, const ExpertsArgs& args);

}  // namespace plait::cuda
