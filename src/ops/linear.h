// Matrix products.
//
// For a BF16 row x and a matrix W [N, K], the product y = W·x is summed in FP32, in an order that
// depends on the back end and on W's shape and format, and never on the other rows.
//
//   kBF16      y[n] = Σ_k x[k]·W[n,k]
//   kFP8Block  y[n] = Σ_j a_j·s[n/128, j] · Σ_{k in j} x̂[k]·q[n,k], over groups j of 128 inputs.
//              Every row, of a prompt or generated, is quantised in FP32 arithmetic:
//              a_j = max(max|x|, kMinActivationRange) / 448 and x̂[k] = E4M3(x[k] · (1 / a_j)).
//   kFP8Row    y[n] = a·s[n] · Σ_k x̂[k]·q[n,k], with a and x̂ likewise, but over the whole row. With
//              a static rule, a is its scale, and x̂ saturates.
//   kInt8Row   y[n] = a·s[n] · Σ_k (x̂[k] − z)·q[n,k], where the sum is exact. With ties to even,
//              x̂[k] = clamp(round(x[k] · (1 / a)) + z, −128, 127). A static rule gives a and z;
//              otherwise a = max(max|x|, kMinActivationRange) / 127 and z = 0.
//   four bits, and eight bits with InputRule::kBF16
//              y[n] = Σ_k x[k]·W[n,k]. Elements are expanded exactly. For kInt4 alone, a back end
//              may round the scales to BF16, and then each weight.
//
// A gated matrix gives N / 2 values: SiLU(y[n]) · y[N/2 + n], from the unrounded y.
#pragma once

#include <span>

#include "base/tensor.h"
#include "ops/norm.h"
#include "ops/weights.h"

namespace plait {

inline constexpr float kMinActivationRange = 1e-10F;

// out = W·x + bias, rounded once.
struct Projection {
  const Matrix* weight = nullptr;  // One matrix.
  const float* bias = nullptr;     // [N] on the device, or none. Never with a gated matrix.
  Tensor out;                      // BF16 or F32 [rows, N]; BF16 [rows, N / 2] when gated.
};

// Rows of every BF16 input of an op start on multiples of 16 bytes; outputs need not.
struct LinearArgs {
  Tensor x;  // BF16 [rows, K], apart from the output.
  Projection projection;
  bool accumulate = false;  // out = BF16(out + (W·x + bias)). Needs a BF16 output, not gated.
};

// Fused: rms_norm, then a linear for each projection.
struct NormLinearArgs {
  Tensor x;
  Norm norm;
  std::span<const Projection> projections;
};

// Fused: x += down·(gate_up·rms_norm(x)), as rms_norm and two linears.
struct MlpArgs {
  Tensor x;  // BF16 [rows, D]
  Norm norm;
  const Matrix* gate_up = nullptr;  // Gated [2I, D]
  const Matrix* down = nullptr;     // [D, I]
};

}  // namespace plait
