#include "server/openai/request.h"

#include "base/error.h"
#include "base/format.h"
#include "base/json.h"

namespace plait::openai {

ReplyOptions read_reply_options(Fields& fields, const ServedModel& model,
                                const http::Request& request) {
  // Without a tokenizer, ids are all that a reply can hold.
  const bool ids_only = !model.tokenizer;
  ReplyOptions options{
      .label = read_label(fields, request),
      .stream = fields.boolean("stream").value_or(false),
      .return_token_ids = fields.boolean("return_token_ids").value_or(ids_only),
      .tokens_as_ids = fields.boolean("return_tokens_as_token_ids").value_or(false) || ids_only,
      .prompt_logprobs = read_logprob_count(fields, "prompt_logprobs", model)};
  if (options.stream && options.prompt_logprobs > 0) {
    throw RequestError("`prompt_logprobs` above 0 cannot be streamed. Leave `stream` out.",
                       "prompt_logprobs");
  }
  if (const Json* value = fields.object("stream_options")) {
    if (!options.stream) {
      throw RequestError("`stream_options` needs `stream` to be true.", "stream_options");
    }
    Fields stream_options(*value, "stream_options");
    options.include_usage = stream_options.boolean("include_usage").value_or(false);
    options.continuous_usage = stream_options.boolean("continuous_usage_stats").value_or(false);
    stream_options.log_unread();
  }
  if (model.options.enable_force_include_usage)
    options.include_usage = options.continuous_usage = true;
  // Labels for a caller's own records.
  for (const std::string_view name : {"user", "metadata", "store", "prompt_cache_key"})
    fields.find(name);
  return options;
}

std::optional<int> read_logprob_count(Fields& fields, std::string_view name,
                                      const ServedModel& model) {
  std::optional<int> count = fields.integer(name, -1);
  if (count == -1) count = model.vocabulary;
  if (count > model.options.max_logprobs) {
    throw RequestError(str("`{}` asks for {} logprobs for each token, and this server gives at "
                           "most {}.",
                           name, *count, model.options.max_logprobs),
                       std::string(name));
  }
  return count;
}

void read_logprob_tokens(Fields& fields, const ServedModel& model, SamplingParams& sampling) {
  if (const Json* ids = fields.find("logprob_token_ids")) {
    sampling.logprob_tokens = read_token_ids(*ids, "logprob_token_ids", model.vocabulary);
  }
}

}  // namespace plait::openai
