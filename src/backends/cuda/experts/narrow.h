// A mixture of experts for a few rows on Hopper, in three narrow kernels (matmul/narrow.h): the
// router, gate and up, and down with the residual. The last two each route for themselves.
#pragma once

#include "backends/cuda/queue.h"
#include "ops/experts.h"

namespace plait::cuda {

// Whether one kernel can take the shared expert, if there is one, along with the routed ones. Their
// static scales may differ.
inline bool shared_is_like_routed(const ExpertBank& routed, const ExpertBank& shared) {
  const auto alike = [](const Matrix& one, const Matrix& other) {
    const MatrixShape& a = one.shape;
    const MatrixShape& b = other.shape;
    return a.format == b.format && a.cols == b.cols && a.group == b.group && a.zeros == b.zeros &&
           a.quantizes_input() == b.quantizes_input();
  };
  return shared.gate_up == nullptr ||
         (alike(*routed.gate_up, *shared.gate_up) && alike(*routed.down, *shared.down));
}

// Returns false, having queued nothing, when the work does not suit these kernels.
bool moe_narrow(Queue& queue, const MoeArgs& args);

}  // namespace plait::cuda
