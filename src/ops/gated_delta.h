// The Gated DeltaNet mixer, between its input and output projections.
//
// For each row t of a sequence, in order:
//  1. y[c] = BF16(SiLU(Σ_j conv_weight[c][j] · qkv_{t-3+j}[c])); qkv is zero before position 0.
//  2. y is all q, all k, then all v. For each key head, k ← k / sqrt(Σk² + 1e-6), and q likewise
//  and
//     then times key_dim^-½.
//  3. For each value head h: β = sigmoid(b[h]), g = −exp(a_log[h]) · softplus(a[h] + dt_bias[h]).
//  4. Value head h uses key head h / (value_heads / key_heads) and an FP32 matrix S [key_dim,
//     value_dim], zero before position 0:  S ← e^g·S;  u = β·(v − Sᵀk);  S ← S + k·uᵀ;  o = Sᵀq.
//  5. out = BF16(o / sqrt(mean(o²) + epsilon) ⊙ norm.weight ⊙ SiLU(z)), for each value head.
//
// Generating rows use this recurrence, with the same bits however many a step brings. Prompt rows
// may use the chunked form, with BF16 operands and chunks aligned to kPageTokens; their bits do not
// depend on where the prompt was split. At position 0 the state's memory may hold NaN.
//
// With a 16-bit state_dtype, S is rounded to it after certain rows. Which those are depends on the
// back end, the row's position and its kind alone. They include each page's end and a prompt's.
//
// Drafts (ops/drafts.h) change no bit either. Those that no later pass recalls leave no trace.
#pragma once

#include <bit>

#include "base/tensor.h"
#include "ops/batch.h"
#include "ops/norm.h"

namespace plait {

inline constexpr int kConvTaps = 4;
inline constexpr int kDeltaLogEntries = 7;

struct GatedDeltaShape {
  int key_heads = 0;
  int value_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  DType state_dtype = DType::kF32;  // Or kBF16, or kF16.
  int drafts = 0;                   // The most that a sequence leaves.

  PLAIT_HOST_DEVICE int channels() const {
    return 2 * key_heads * key_dim + value_heads * value_dim;
  }

  // A row and its drafts can write their own entries while others still read the three before them.
  int window_entries() const { return std::bit_ceil<unsigned>(kConvTaps + drafts); }
  PLAIT_HOST_DEVICE int log_entries() const { return kDeltaLogEntries + drafts; }

  // One unit, with the raw qkv of the last few positions.
  StateDecl conv_window() const {
    return {.kind = StateKind::kRing,
            .unit_bytes = size_of(DType::kBF16) * window_entries() * channels()};
  }

  // A unit for each value head: S, then room to log some positions' (k, u, decay), so that a back
  // end need not write all of S for every token, and can leave drafts out of it.
  StateDecl matrices() const {
    const int log_floats = log_entries() * (key_dim + value_dim + 4);
    return {.kind = StateKind::kRecurrent,
            .unit_bytes = size_of(state_dtype) * key_dim * value_dim + sizeof(float) * log_floats,
            .units = value_heads};
  }
};

// Inputs are BF16 and are left as they are. A back end refuses a shape that it has no kernel for
// with ConfigError, in dry runs too.
struct GatedDeltaArgs {
  const Batch* batch = nullptr;
  GatedDeltaShape shape;
  Tensor qkv;                          // [rows, channels]
  Tensor z;                            // [rows, value_heads · value_dim]
  Tensor b;                            // [rows, value_heads]; rows need not be aligned.
  Tensor a;                            // Likewise.
  const float* conv_weight = nullptr;  // [channels, kConvTaps]
  const float* a_log = nullptr;        // [value_heads]
  const float* dt_bias = nullptr;      // [value_heads]
  Norm norm;                           // [value_dim]
  FixedState conv_window;
  FixedState matrices;
  Tensor out;  // BF16 [rows, value_heads · value_dim]
};

}  // namespace plait
