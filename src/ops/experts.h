// Mixtures of experts.
//
// A row has top_k routed slots, then one more if there is a shared expert.
#pragma once

#include "base/tensor.h"
#include "ops/norm.h"
#include "ops/weights.h"

namespace plait {

struct Routing {
  int experts = 0;
  int top_k = 0;
  bool renormalize = true;  // Softmax over the chosen logits; otherwise over all experts'.
  bool shared = false;      // Logit number `experts` is the shared expert's gate.
  float shared_share = 1;   // Below 1 where several ranks each add the whole shared expert.

  int slots() const { return top_k + (shared ? 1 : 0); }
  int logits() const { return experts + (shared ? 1 : 0); }
};

// Slot i takes the expert with the i-th largest logit, ties to the lower id, and its softmax as the
// weight. The shared slot's weight is its share of the sigmoid of its logit. The ids are distinct
// and in range whatever the logits hold.
struct RouteArgs {
  Tensor logits;  // F32 [rows, routing.logits()]
  Routing routing;
  Tensor ids;      // I32 [rows, top_k]
  Tensor weights;  // F32 [rows, routing.slots()]
};

// What makes an expert's I inner values from its first product y, with the bias, unrounded.
enum class ExpertActivation : uint8_t {
  kSiLU,         // SiLU(y[n]) · y[I + n]
  kGELU,         // GELU(y[n]) · y[I + n], with the error function
  kSquaredReLU,  // max(y[n], 0)², from a matrix that is not gated
};

struct ExpertRange {
  int first = 0;
  int count = 0;

  PLAIT_HOST_DEVICE bool holds(int id) const { return id >= first && id < first + count; }
};

struct ExpertBank {
  const Matrix* gate_up = nullptr;  // Gated, count × [2I, D]; or count × [I, D].
  const Matrix* down = nullptr;     // count × [D, I]
  ExpertActivation activation = ExpertActivation::kSiLU;
  const float* gate_up_bias = nullptr;  // [count, gate_up's rows] on the device, or none.
  const float* down_bias = nullptr;     // [count, D]
  // The id of its first expert. A slot whose expert it does not hold adds nothing.
  int first = 0;

  ExpertRange held() const { return {first, gate_up->shape.count}; }
};

// With the products of ops/linear.h, for each slot: h = BF16(activation(gate_up·x + bias)) and
// y = BF16(down·h + bias). Then residual = BF16(residual + Σ weight·y), the sum taken first, in
// FP32 and in slot order. Each h is quantised as a row of its own.
struct ExpertsArgs {
  Tensor x;  // BF16 [rows, D], apart from the residual.
  Tensor ids;
  Tensor weights;
  ExpertBank routed;
  ExpertBank shared;  // Null, or one expert. Its width and format may differ from the routed ones'.
  Tensor residual;    // BF16 [rows, D]
  // Every slot takes BF16(weight·x) in place of x, and its y is added without the weight.
  bool weight_on_input = false;
  bool accumulate = true;  // Otherwise the residual counts as zero, whatever it holds.
};

// Fused: h = rms_norm(x); a linear from h to F32 logits; route; experts from h into x.
struct MoeArgs {
  Tensor x;
  Norm norm;
  const Matrix* router = nullptr;  // kBF16 [routing.logits(), D]
  Routing routing;
  ExpertBank routed;
  ExpertBank shared;
  Tensor ids;  // An output, for back ends that wrap this one to observe: I32 [rows, top_k]
  // If not empty, it gets the sum, and x is left as it is.
  Tensor part;
};

}  // namespace plait
