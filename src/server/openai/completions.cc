// POST /v1/completions
#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "base/json.h"
#include "server/openai/routes.h"
#include "server/openai/writer.h"

namespace plait::openai {
namespace {

constexpr int kDefaultMaxTokens = 16;

class CompletionWriter : public Writer {
 public:
  // `echoes` has each prompt's text, or is empty.
  CompletionWriter(const ServedModel& model, const ReplyOptions& options,
                   const GenerationRequest& request, std::vector<std::string> echoes)
      : Writer(model, options, "cmpl-", "text_completion"),
        echoes_(std::move(echoes)),
        offsets_(request.prompts.size() * request.n) {}

 private:
  void describe(const Generation& generation, const ChoiceUpdate& update, Json& choice,
                Json&) override {
    const GenerationRequest& request = generation.request();
    const std::vector<int32_t>& prompt = generation.prompt_of(update.choice);
    const bool echo = update.first && !echoes_.empty();
    choice["text"] = echo ? echoes_[update.choice / request.n] + update.text : update.text;

    if (const auto top = request.sampling.logprobs) {
      Json& logprobs = choice["logprobs"] = LogprobFormat::empty_for_completion();
      int64_t& offset = offsets_[update.choice];
      if (echo) {
        logprobs_.add_unscored(prompt.front(), offset, logprobs);
        logprobs_.add_for_completion(update.prompt_scores, *top, offset, logprobs);
      }
      logprobs_.add_for_completion(update.scores, *top, offset, logprobs);
    }
    if (!update.first) return;
    if (const auto top = options_.prompt_logprobs) {
      choice["prompt_logprobs"] = logprobs_.for_prompt(update.prompt_scores, *top);
    }
    if (options_.return_token_ids) choice["prompt_token_ids"] = prompt;
  }

  std::vector<std::string> echoes_;
  std::vector<int64_t> offsets_;  // Characters so far, for each choice.
};

// Each is text or a list of ids.
std::vector<const Json*> split_prompts(const Json& value) {
  if (!value.is_array() || value.empty() || value.front().is_number()) return {&value};
  std::vector<const Json*> prompts;
  for (const Json& prompt : value) prompts.push_back(&prompt);
  return prompts;
}

std::vector<int32_t> encode(const Json& prompt, const ServedModel& model, bool add_special_tokens) {
  std::vector<int32_t> ids;
  if (prompt.is_string()) {
    ids = model.tokenizer_for("prompt").encode(prompt.get_ref<const std::string&>(),
                                               add_special_tokens);
  } else if (prompt.is_array()) {
    ids = read_token_ids(prompt, "prompt", model.vocabulary);
  } else {
    reject_value("prompt", "text, token ids, or a list of either", prompt);
  }
  if (ids.empty()) reject_value("prompt", "at least one token long", prompt);
  return ids;
}

}  // namespace

http::Response completions(const ServedModel& model, const http::Request& request) {
  const Json body = parse_body(request.body);
  Fields fields(body);
  check_model(fields, model);
  refuse_unimplemented(fields);

  const ReplyOptions options = read_reply_options(fields, model, request);
  const bool echo = fields.boolean("echo").value_or(false);
  GenerationRequest generation = read_generation(fields, model);
  SamplingParams& sampling = generation.sampling;
  sampling.logprobs = read_logprob_count(fields, "logprobs", model);
  sampling.prompt_logprobs =
      std::max(options.prompt_logprobs, echo ? sampling.logprobs : std::nullopt);
  // With no answer, there has to be a prompt to show or to score.
  generation.max_tokens = fields.integer("max_tokens", echo || options.prompt_logprobs ? 0 : 1);
  if (!fields.mentions("max_tokens")) generation.default_max_tokens = kDefaultMaxTokens;

  const bool add_special_tokens = fields.boolean("add_special_tokens").value_or(true);
  const std::vector<const Json*> prompts = split_prompts(fields.required("prompt"));
  for (const Json* prompt : prompts) {
    generation.prompts.push_back(encode(*prompt, model, add_special_tokens));
  }
  const bool truncated = truncate_prompts(fields, model, generation);

  std::vector<std::string> echoes(echo ? prompts.size() : 0);
  for (size_t i = 0; i < echoes.size() && model.tokenizer; ++i) {
    echoes[i] = prompts[i]->is_string() && !truncated
                    ? prompts[i]->get<std::string>()
                    : model.tokenizer->decode(generation.prompts[i]);
  }
  fields.log_unread();
  auto writer = std::make_unique<CompletionWriter>(model, options, generation, std::move(echoes));
  return start_reply(model, request, std::move(generation), options.stream, std::move(writer));
}

}  // namespace plait::openai
