// What a request forbids or favours. ops/steer.h gives the arithmetic.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "ops/steer.h"
#include "sampling/grammar.h"
#include "text/parsers/reasoning.h"

namespace plait {

// How to follow the reasoning that comes before an answer.
struct Reasoning {
  Tokenizer tokenizer;
  ReasoningStart start = ReasoningStart::kNever;
  ToolFormat ending_calls = ToolFormat::kNone;
  std::optional<int> budget;  // Tokens, after which the end marker is forced.
};

struct Constraints {
  std::vector<TokenBias> logit_bias;
  std::vector<int32_t> allowed_tokens;  // Empty: all.
  // The last token of each is forbidden when the output ends in the others.
  std::vector<std::vector<int32_t>> bad_words;
  int min_tokens = 0;  // Stop tokens are forbidden until so many have been drawn.
  // The answer follows it, and stops only where it is complete. Reasoning is free.
  std::shared_ptr<const Grammar> grammar;
  std::optional<Reasoning> reasoning;

  bool any() const {
    return !logit_bias.empty() || !allowed_tokens.empty() || !bad_words.empty() || min_tokens > 0 ||
           grammar != nullptr || (reasoning && reasoning->budget);
  }
};

// Throws RequestError for what is out of range, or could leave no token to draw.
void validate(const Constraints& constraints, std::span<const int32_t> stop_tokens, int vocabulary);

// Throws RequestError, blaming `field`, for a token outside the vocabulary.
void require_tokens(const std::string& field, std::span<const int32_t> tokens, int vocabulary);

}  // namespace plait
