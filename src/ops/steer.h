// Changing logits before a draw. For each sampled row, in FP32 and in this order:
//  1. Tokens outside its mask become −∞.
//  2. Biases are added.
//  3. A token in the slot's history has its logit divided by `repetition` if that is positive, and
//     otherwise multiplied by it.
//  4. A token generated n > 0 times loses frequency · n, and then presence.
#pragma once

#include <cstdint>

#include "base/tensor.h"
#include "ops/batch.h"

namespace plait {

inline constexpr int kMaxBiases = 2048;

enum class MaskKind : uint8_t {
  kNone,
  kDraw,     // Applies to the result alone.
  kGrammar,  // Applies to the input too, and so to the logprobs that are taken from it.
};

struct TokenBias {
  int32_t token;
  float bias;
};

struct Steering {
  int32_t prompt_length = 0;
  float repetition = 1;
  float frequency = 0;
  float presence = 0;
  int32_t bias_count = 0;  // Their tokens are distinct.
  MaskKind mask = MaskKind::kNone;

  PLAIT_HOST_DEVICE bool penalizes() const {
    return repetition != 1 || frequency != 0 || presence != 0;
  }

  // Steps 3 and 4, for a token of the history.
  PLAIT_HOST_DEVICE float penalized(float logit, int times_generated) const {
    logit = logit > 0 ? logit / repetition : logit * repetition;
    return times_generated > 0 ? logit - frequency * static_cast<float>(times_generated) - presence
                               : logit;
  }
};

// One row's part of a SteeringTable. Token t is allowed if bit t % 32 of word t / 32 is set.
struct SteeringRow {
  Steering& steering;
  TokenBias* biases;  // [kMaxBiases]
  uint32_t* mask;
};

// A row for each sample, on the device or pinned.
struct SteeringTable {
  Steering* steering = nullptr;
  TokenBias* biases = nullptr;
  uint32_t* masks = nullptr;
  int mask_words = 0;

  PLAIT_HOST_DEVICE SteeringRow operator[](int64_t row) const {
    return {steering[row], biases + row * kMaxBiases, masks + row * mask_words};
  }
};

// Rows are those of ops/sample.h. Padding rows are skipped.
struct SteerArgs {
  const Batch* batch = nullptr;
  SteeringTable table;
  Tensor logits;  // F32 [shape.samples, vocabulary]
  Tensor out;     // The same, apart from it.
};

}  // namespace plait
