// Drawing tokens, and reporting their log-probabilities.
//
// Tokens are ordered by descending logit, ties to the lower id. With a slot's SamplerSettings:
//  1. At temperature 0 the first token is taken.
//  2. Otherwise z = (logit − best logit) / temperature, and a token's mass is the integer
//     ⌊exp(z) · kMassOne⌋, so that sums of masses have no order.
//  3. min_p keeps tokens with exp(z) ≥ min_p. top_k keeps the first k. top_p < 1 then keeps a token
//     if the mass before it is under top_p times the mass of all that top_k kept. The first token
//     is always kept.
//  4. The kept token with the largest z + gumbel_noise is taken, ties to the lower id.
//
// So a draw is a function of the logits, the key and the position. A NaN logit counts as −∞, and
// the history's token is in range whatever the logits hold.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/hash.h"
#include "base/tensor.h"
#include "ops/batch.h"

namespace plait {

inline constexpr float kMassOne = 0x1p40F;
inline constexpr int32_t kUnsoundDraw = -2;

// False for NaN and +∞. Masks make −∞, so that is sound.
PLAIT_HOST_DEVICE inline bool is_sound(float logit) { return logit < INFINITY; }

// `position` is where the drawn token will stand.
PLAIT_HOST_DEVICE inline float gumbel_noise(uint64_t key, int position, int token) {
  return -logf(-logf(unit_interval(keyed_bits(keyed_bits(key, position), token))));
}

// Row i of the logits belongs to batch row batch.sample_rows[i]. Its token goes to tokens[i], and
// to the slot's history at the next position, where the next step finds it. Padding rows are
// skipped. If any of a row's logits is not sound, tokens[i] is kUnsoundDraw.
struct SampleArgs {
  const Batch* batch = nullptr;
  Tensor logits;              // F32 [shape.samples, vocabulary], left as it is.
  int32_t* tokens = nullptr;  // [shape.samples], on the device or pinned.
};

// Leaves in each row what its draw is made from: logit / temperature for the tokens that step 3
// keeps, and −∞ for the others. Rows at temperature 0, and padding rows, are left as they are.
struct FilterArgs {
  const Batch* batch = nullptr;
  Tensor logits;  // F32 [shape.samples, vocabulary]
};

struct TokenLogprob {
  int32_t token;
  float logprob;  // Of the logits as they are given, without temperature or filters.
};

struct TokenScore {
  TokenLogprob actual;
  int32_t rank;       // 1 + the number of tokens with a larger logit.
  int32_t top_count;  // As the slot asked, or the vocabulary's size if that is less.
  TokenLogprob top[kMaxTopLogprobs];  // NOLINT(modernize-avoid-c-arrays): kernels write it.
};

// Scores the token that follows each row in its slot's history. Padding rows, and rows whose slot
// asks for kNoLogprobs, are skipped at next to no cost.
struct ScoreArgs {
  const Batch* batch = nullptr;
  Tensor logits;  // F32 [n, vocabulary]
  // Absent (negative): row i is batch.sample_rows[i], and the slot's `logprobs` applies. Otherwise
  // row i is batch row first_prompt_row + i, and `prompt_logprobs` applies.
  int first_prompt_row = -1;
  TokenScore* scores = nullptr;  // [n], on the device.
  bool as_logits = false;        // Report logits in place of logprobs.
};

}  // namespace plait
