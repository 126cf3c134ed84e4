// The first half of an MLP, for one matrix or for experts.
#pragma once

#include "backends/cuda/matmul/product.h"

namespace plait::cuda {

// Runs a gated product that has no output yet, and returns its result as `down` needs it.
Activations multiply_gated(Queue& queue, Scratch::Scope& scope, Product product,
                           const Matrix& down);

}  // namespace plait::cuda
