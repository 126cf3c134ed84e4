#include "sampling/params.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "base/error.h"
#include "base/format.h"
#include "base/hash.h"

namespace plait {
namespace {

template <typename T>
void require(bool holds, const std::string& field, const std::string& rule, T value) {
  if (!holds) throw RequestError(str("{} must be {}, but it is {}.", field, rule, value), field);
}

void require_top_count(const std::string& field, std::optional<int> count) {
  if (!count) return;
  require(*count >= 0 && *count <= kMaxTopLogprobs, field, str("from 0 to {}", kMaxTopLogprobs),
          *count);
}

}  // namespace

void validate(const SamplingParams& params) {
  require(std::isfinite(params.temperature) && params.temperature >= 0, "temperature",
          "finite and at least 0", params.temperature);
  require(params.top_k >= -1, "top_k", "positive, or 0 or -1 for off", params.top_k);
  require(params.top_p > 0 && params.top_p <= 1, "top_p", "above 0 and at most 1", params.top_p);
  require(params.min_p >= 0 && params.min_p <= 1, "min_p", "from 0 to 1", params.min_p);
  require(std::isfinite(params.repetition_penalty) && params.repetition_penalty > 0,
          "repetition_penalty", "finite and above 0", params.repetition_penalty);
  require(std::abs(params.frequency_penalty) <= 2, "frequency_penalty", "from -2 to 2",
          params.frequency_penalty);
  require(std::abs(params.presence_penalty) <= 2, "presence_penalty", "from -2 to 2",
          params.presence_penalty);
  require(params.logprob_tokens.size() <= kMaxTopLogprobs, "logprob_token_ids",
          str("at most {} long", kMaxTopLogprobs), params.logprob_tokens.size());
  if (!params.logprob_tokens.empty() && !params.logprobs) {
    throw RequestError("logprob_token_ids needs logprobs to be set.", "logprob_token_ids");
  }
  require_top_count("logprobs", params.logprobs);
  require_top_count("prompt_logprobs", params.prompt_logprobs);
}

SamplerSettings sampler_settings(const SamplingParams& params, uint64_t fallback_seed) {
  // As in vLLM. Dividing by a smaller temperature could overflow.
  constexpr float kGreedyBelow = 1e-5F;
  SamplerSettings settings{
      .key = keyed_bits(params.seed.value_or(fallback_seed), params.choice),
      .temperature = params.temperature < kGreedyBelow ? 0 : params.temperature,
      .top_k = std::max(params.top_k, 0),
      .top_p = params.top_p,
      .min_p = params.min_p,
      .logprobs = params.logprobs.value_or(kNoLogprobs),
      .prompt_logprobs = params.prompt_logprobs.value_or(kNoLogprobs)};
  if (!params.logprob_tokens.empty()) {
    settings.lists = 1;
    settings.logprobs = static_cast<int32_t>(params.logprob_tokens.size());
    std::ranges::copy(params.logprob_tokens, settings.listed);
  }
  return settings;
}

}  // namespace plait
