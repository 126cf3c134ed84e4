// The request fields that chat and text completions share. Each function throws RequestError.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "server/fields.h"
#include "server/generation.h"
#include "server/http/message.h"

namespace plait::openai {

// What shapes the reply, and leaves the tokens alone.
struct ReplyOptions {
  std::string label;  // The reply's id, without its prefix.
  bool stream = false;
  bool include_usage = false;
  bool continuous_usage = false;
  bool return_token_ids = false;
  bool tokens_as_ids = false;
  std::optional<int> prompt_logprobs;
};

// A `model` that is given must be one of ours.
void check_model(Fields& fields, const ServedModel& model);

// Fields that would change the answer, and that Plait cannot obey.
void refuse_unimplemented(Fields& fields);

ReplyOptions read_reply_options(Fields& fields, const ServedModel& model,
                                const http::Request& request);

// All but the prompts, the length of the answer, and logprobs.
GenerationRequest read_generation(Fields& fields, const ServedModel& model);

// How many of the best tokens to report.
std::optional<int> read_logprob_count(Fields& fields, std::string_view name,
                                      const ServedModel& model);

// Applies `truncate_prompt_tokens` once the prompts and max_tokens are known. True if it cut any.
bool truncate_prompts(Fields& fields, const ServedModel& model, GenerationRequest& request);

}  // namespace plait::openai
