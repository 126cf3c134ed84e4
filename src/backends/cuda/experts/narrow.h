// A mixture of experts for a few rows on Hopper, in three narrow kernels (matmul/narrow.h): the
// router, gate and up, and down with the residual. The last two each route for themselves.
#pragma once

#include "backends/cuda/queue.h"
#include "ops/experts.h"

namespace plait::cuda {

// Whether one kernel can take the shared expert, if there is one, along with the routed ones.
inline bool shared_is_like_routed(const ExpertBank& routed, const ExpertBank& shared) {
  const auto alike = [](const Matrix& one, const Matrix& other) {
    return one.shape.format == other.shape.format && one.shape.cols == other.shape.cols;
  };
  return shared.gate_up == nullptr ||
         (alike(*routed.gate_up, *shared.gate_up) && alike(*routed.down, *shared.down));
}

// Returns false, having queued nothing, when the work does not suit these kernels.
bool moe_narrow(Queue& queue, const MoeArgs& args);

}  // namespace plait::cuda
