// Products by microscaled matrices (MatrixShape::microscaled), and the norm before them.
//
// Weights are expanded exactly, and y[n] = Σ_k x[k]·W[n,k] is summed in FP32, in an order that
// depends on the back end alone. With `rounds`, a result is the input of another such product, and
// gets Rounding::kF8.
//
// Here and in the other ops of this family, activations are BF16, and all their rows start on
// multiples of 16 bytes. The reference also takes F32 ones.
#pragma once

#include "base/tensor.h"
#include "ops/experts.h"
#include "ops/norm.h"
#include "ops/rounding.h"

namespace plait {

inline constexpr int kMostMxExperts = 1024;
inline constexpr int kMostMxSlots = 32;

// As rms_norm.
struct MxNormArgs {
  Tensor x;
  Norm norm;
  Tensor out;
  bool rounds = false;
};

// With several matrices, x and out are each cut into as many equal ranges of columns.
struct MxLinearArgs {
  Tensor x;                        // [rows, count · K]
  const Matrix* weight = nullptr;  // count × [N, K], not gated.
  Tensor out;                      // [rows, count · N], apart from x.
  bool rounds = false;
};

// Routes, and runs the chosen experts and a shared one.
//  1. s = √softplus(logit). Slot i takes the expert with the i-th largest s + bias, ties to the
//     lower id. The ids are distinct and in range whatever the logits hold.
//  2. A slot's weight is g = scale · s / (Σ chosen s + 10⁻²⁰), without the division if it is the
//     only one. The shared expert's is `shared_share`.
//  3. With y = gate_up·x, h[n] = g · SiLU(min(y[n], limit)) · clamp(y[I + n], ±limit), and the
//     slot's result is down·h. Both are rounded to the activations' type, and h as `rounds` says.
//  4. out is the sum of the results in FP32, in slot order with the shared expert's last.
struct MxExpertsArgs {
  Tensor x;                     // [rows, D]
  Tensor logits;                // F32 [rows, experts]
  const float* bias = nullptr;  // [experts], on the device.
  float scale = 1;
  float limit = 0;
  ExpertBank routed;  // Only their matrices and `first` count. Both have one width.
  ExpertBank shared;
  bool rounds = false;
  Tensor ids;              // An output: I32 [rows, top_k]
  Tensor out;              // [rows, D], apart from x.
  float shared_share = 1;  // See Routing.
};

}  // namespace plait
