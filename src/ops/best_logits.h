// A draw that keeps at most kBestTokens tokens depends on no others. So ranks that each have a part
// of the vocabulary exchange short lists in place of their logits.
#pragma once

#include "base/tensor.h"
#include "ops/slots.h"

namespace plait {

inline constexpr int kBestTokens = 64;
inline constexpr int kBestSpan = 16384;

struct TokenLogit {
  int32_t token;  // Negative: none.
  float logit;
};

// The width of the lists for so many tokens, in words.
constexpr int best_list_words(int tokens) { return ceil_div(tokens, kBestSpan) * kBestTokens * 2; }

constexpr bool draws_among_best(const SamplerSettings& settings) {
  return settings.temperature == 0 || (settings.top_k > 0 && settings.top_k <= kBestTokens);
}

// For each kBestSpan columns, lists the first kBestTokens in the order of ops/sample.h, by
// ascending id. A NaN becomes +∞, so that the draw is unsound. Places that are left over hold no
// token.
struct ListBestArgs {
  Tensor logits;  // F32 [rows, tokens]
  int first_token = 0;
  Tensor lists;  // I32 [rows, at least best_list_words(tokens)], of TokenLogit.
};

// Each listed token gets its logit, and all others −∞.
struct SpreadBestArgs {
  Tensor lists;
  Tensor out;  // F32 [rows, vocabulary]
};

}  // namespace plait
