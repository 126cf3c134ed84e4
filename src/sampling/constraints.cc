#include "sampling/constraints.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/error.h"
#include "base/format.h"

namespace plait {
namespace {

void require_room_for_grammar(const Constraints& constraints,
                              std::span<const int32_t> stop_tokens) {
  const auto refuse = [](bool present, const char* field) {
    if (!present) return;
    throw RequestError(str("`{}` could leave structured output, or a required tool call, no way to "
                           "finish. Leave one out.",
                           field),
                       field);
  };
  refuse(!constraints.allowed_tokens.empty(), "allowed_token_ids");
  refuse(!constraints.bad_words.empty(), "bad_words");
  refuse(constraints.min_tokens > 0, "min_tokens");
  refuse(stop_tokens.empty(), "ignore_eos");
}

void require_a_token_left(const Constraints& constraints, std::span<const int32_t> stop_tokens) {
  std::set left(constraints.allowed_tokens.begin(), constraints.allowed_tokens.end());
  if (const auto& reasoning = constraints.reasoning; reasoning && reasoning->budget) {
    const std::vector<int32_t> marker = reasoning->tokenizer.encode(kThinkClose, false);
    if (!std::ranges::all_of(marker, [&](int32_t token) { return left.contains(token); })) {
      throw RequestError(
          "`thinking_token_budget` needs the tokens of </think> among `allowed_token_ids`.",
          "allowed_token_ids");
    }
  }
  for (const std::vector<int32_t>& word : constraints.bad_words) left.erase(word.back());
  for (const int32_t token : constraints.min_tokens > 0 ? stop_tokens : stop_tokens.first(0))
    left.erase(token);
  if (left.empty()) {
    throw RequestError(
        "`bad_words` and `min_tokens` could forbid all of `allowed_token_ids`. Allow more.",
        "allowed_token_ids");
  }
}

}  // namespace

void require_tokens(const std::string& field, std::span<const int32_t> tokens, int vocabulary) {
  for (const int32_t token : tokens) {
    if (token >= 0 && token < vocabulary) continue;
    throw RequestError(str("Token id {} in {} is out of the model's vocabulary, which is 0 to {}.",
                           token, field, vocabulary - 1),
                       field);
  }
}

void validate(const Constraints& constraints, std::span<const int32_t> stop_tokens,
              int vocabulary) {
  require_tokens("allowed_token_ids", constraints.allowed_tokens, vocabulary);
  for (const TokenBias& entry : constraints.logit_bias) {
    require_tokens("logit_bias", {&entry.token, 1}, vocabulary);
    if (!std::isfinite(entry.bias))
      throw RequestError("`logit_bias` must be finite.", "logit_bias");
  }
  for (const std::vector<int32_t>& word : constraints.bad_words) {
    if (word.empty()) throw RequestError("`bad_words` must not hold an empty word.", "bad_words");
    require_tokens("bad_words", word, vocabulary);
  }
  const size_t entries =
      constraints.logit_bias.size() + constraints.bad_words.size() + stop_tokens.size();
  if (constraints.any() && entries > kMaxBiases) {
    throw RequestError(
        str("`logit_bias`, `bad_words` and the stop tokens have {} entries together, and "
            "may have {}. To allow only a few tokens, use `allowed_token_ids`.",
            entries, kMaxBiases),
        "logit_bias");
  }
  if (constraints.grammar) require_room_for_grammar(constraints, stop_tokens);
  if (!constraints.allowed_tokens.empty()) require_a_token_left(constraints, stop_tokens);
}

}  // namespace plait
