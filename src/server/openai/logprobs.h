// Token scores in the three shapes that replies give them.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "base/json_fwd.h"
#include "ops/sample.h"
#include "text/tokenizer/tokenizer.h"

namespace plait::openai {

class LogprobFormat {
 public:
  // Tokens read "token_id:N" with `as_ids`, which must be set if there is no tokenizer.
  LogprobFormat(const Tokenizer* tokenizer, bool as_ids) : tokenizer_(tokenizer), as_ids_(as_ids) {}

  // {"content": [{token, logprob, bytes, top_logprobs}]}
  Json for_chat(std::span<const TokenScore> scores) const;

  // Adds to {text_offset, token_logprobs, tokens, top_logprobs}, with the best `top` of each score.
  // `offset` counts characters, and moves past the tokens.
  void add_for_completion(std::span<const TokenScore> scores, int top, int64_t& offset,
                          Json& logprobs) const;
  // The same for a prompt's first token, which has no score.
  void add_unscored(int32_t token, int64_t& offset, Json& logprobs) const;
  static Json empty_for_completion();

  // [null, {id: {logprob, rank, decoded_token}}, …], with the best `top` of each score.
  Json for_prompt(std::span<const TokenScore> scores, int top) const;

 private:
  std::string text_of(int32_t token) const;
  std::string name_of(int32_t token) const;
  Json chat_entry(TokenLogprob entry) const;
  Json prompt_entry(TokenLogprob entry, int rank) const;
  void add_token(int32_t token, int64_t& offset, Json& logprobs) const;

  const Tokenizer* tokenizer_;
  bool as_ids_;
};

}  // namespace plait::openai
