// The request fields that chat and text completions share. Each function throws RequestError.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "server/request_fields.h"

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

ReplyOptions read_reply_options(Fields& fields, const ServedModel& model,
                                const http::Request& request);

// How many of the best tokens to report.
std::optional<int> read_logprob_count(Fields& fields, std::string_view name,
                                      const ServedModel& model);

void read_logprob_tokens(Fields& fields, const ServedModel& model, SamplingParams& sampling);

}  // namespace plait::openai
