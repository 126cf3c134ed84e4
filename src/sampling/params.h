// How a request wants its tokens drawn and scored. ops/sample.h gives the arithmetic.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ops/slots.h"

namespace plait {

struct SamplingParams {
  float temperature = 1;  // 0 is greedy.
  int top_k = 0;          // 0 and -1 are off.
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;  // ops/steer.h has these three.
  float frequency_penalty = 0;
  float presence_penalty = 0;
  std::optional<uint64_t> seed;  // Absent: the engine picks one.
  int choice = 0;                // Tells apart the answers to one request with one seed.
  // How many of the best tokens to report beside each generated, or each prompt, token.
  std::optional<int> logprobs;
  std::optional<int> prompt_logprobs;
  // Reported beside each generated token, in place of the best. They need `logprobs`.
  std::vector<int32_t> logprob_tokens;

  bool penalizes() const {
    return repetition_penalty != 1 || frequency_penalty != 0 || presence_penalty != 0;
  }
};

// Throws RequestError, naming the field.
void validate(const SamplingParams& params);

// `fallback_seed` stands in for an absent seed.
SamplerSettings sampler_settings(const SamplingParams& params, uint64_t fallback_seed);

}  // namespace plait
