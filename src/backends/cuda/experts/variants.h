// The row-wise kernels of experts with biases, other activations, or weights on their inputs. The
// products of those give plain FP32 sums, which these finish.
#pragma once

#include <optional>

#include "backends/cuda/queue.h"
#include "ops/experts.h"

namespace plait::cuda {

inline bool is_plain(const ExpertBank& bank) {
  return bank.activation == ExpertActivation::kSiLU && bank.gate_up_bias == nullptr &&
         bank.down_bias == nullptr;
}

// out[r · slots + s] = BF16(weights[r][s] · x[r])
void weight_inputs(Queue& queue, const Tensor& x, const Tensor& weights, const Tensor& out);

struct Finishing {
  Tensor sums;  // F32 [rows · slots, …]. A gated matrix's up values are its second half.
  Tensor ids;
  bool shared = false;  // Whether to finish the shared slot of each row, or the routed ones.
  const float* bias = nullptr;
  std::optional<ExpertActivation> activation;
  Tensor out;  // BF16
  ExpertRange held;
};

void finish_slots(Queue& queue, const Finishing& finishing);

}  // namespace plait::cuda
