// What goes into the engine, and what comes out.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ops/sample.h"
#include "sampling/constraints.h"
#include "sampling/params.h"
#include "scheduler/spec.h"

namespace plait {

using RequestId = uint64_t;

enum class FinishReason : uint8_t {
  kStop,       // The token is one of stop_token_ids.
  kLength,     // max_tokens or max_model_len was reached.
  kCancelled,  // By Engine::cancel, or because the engine is being destroyed.
  kError,      // The engine failed, a value was not finite, or a grammar allowed no token.
};

// One token, or the end of a request, or both. What it points to lasts only for the callback.
struct Output {
  std::optional<int32_t> token;       // Absent with kCancelled and kError, and if max_tokens is 0.
  const TokenScore* score = nullptr;  // The token's, if logprobs were asked for.
  // In the first output, if prompt_logprobs were asked for. Element i scores prompt token i + 1.
  std::span<const TokenScore> prompt_scores;
  std::optional<FinishReason> finish;              // In a request's last output, and only there.
  std::string_view error;                          // With kError.
  std::span<const float> pooled;                   // In the last, with pooling.
  std::chrono::steady_clock::time_point admitted;  // When the request first left the queue.
  int cached_tokens = 0;  // Of the prompt, which were not computed for this request.
};

// Runs on the engine's thread, between steps, so it must be quick and must not throw. It may call
// Engine::submit and Engine::cancel. If that thread stalls, the last call comes from another.
using OutputCallback = std::function<void(const Output&)>;

struct Request {
  std::vector<int32_t> prompt;
  SamplingParams sampling;
  // Absent: until max_model_len. 0 only scores the prompt.
  std::optional<int> max_tokens;
  // The engine knows no end-of-sequence token but these. The one that stops a request is output.
  std::vector<int32_t> stop_token_ids;
  OutputCallback on_output;
  Constraints constraints;
  Pooling pooling = Pooling::kNone;  // It needs max_tokens to be 0.
  int priority = 0;        // Lower runs first. Any but 0 needs SchedulingPolicy::kPriority.
  std::string cache_salt;  // Only requests with the same salt share cached prefixes.
  // Positions in the prompt at which later prompts are likely to part from it, such as the end of a
  // system prompt. They only steer where snapshots are taken.
  std::vector<int> boundaries;
  std::string label;  // What traces and timelines call it.
};

}  // namespace plait
