// A request, as the scheduler takes it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ops/slots.h"

namespace plait {

using SequenceId = uint64_t;

// Which of a prompt's hidden states are wanted, to be averaged.
enum class Pooling : uint8_t { kNone, kLast, kMean };

struct SequenceSpec {
  SequenceId id = 0;
  std::vector<int32_t> prompt;
  int max_length = 0;  // The prompt's length plus the most tokens to generate, which may be none.
  std::vector<int32_t> stop_tokens;
  SamplerSettings settings;
  bool steered = false;
  Pooling pooling = Pooling::kNone;
  int priority = 0;  // Lower runs first.
  // Prompts share work with those of the same scope. Absent: with none.
  std::optional<std::string> cache_scope;
  std::vector<int> boundaries;  // Positions at which later prompts are likely to part from it.
};

}  // namespace plait
