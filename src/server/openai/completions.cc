// POST /v1/completions
#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "base/format.h"
#include "base/json.h"
#include "server/openai/routes.h"
#include "server/openai/writer.h"
#include "server/output_format.h"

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
    choice["text"] =
        (echo ? echoes_[update.choice / request.n] : "") + join(update.parts, Part::kContent);

    if (const auto top = request.sampling.logprobs) {
      Json& logprobs = choice["logprobs"] = LogprobFormat::empty_for_completion();
      int64_t& offset = offsets_[update.choice];
      if (echo) {
        logprobs_.add_unscored(prompt.front(), offset, logprobs);
        logprobs_.add_for_completion(update.prompt_scores, *top, offset, logprobs);
      }
      logprobs_.add_for_completion(update.scores, kMaxTopLogprobs, offset, logprobs);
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

  read_logprob_tokens(fields, model, sampling);
  for (const char* name : {"thinking_token_budget", "chat_template"}) {
    if (fields.find(name))
      throw RequestError(str("`{}` is only for chat. Leave it out.", name), name);
  }
  Json format = read_structured_outputs(fields);
  read_response_format(fields.find("response_format"), "response_format", format);
  constrain(model, format, generation);

  generation.prompts = read_prompts(fields, "prompt", model);
  const bool truncated = truncate_prompts(fields, model, generation);
  const Json& given = fields.required("prompt");
  std::vector<std::string> echoes(echo ? generation.prompts.size() : 0);
  for (size_t i = 0; i < echoes.size() && model.tokenizer; ++i) {
    const Json& prompt = given.is_array() ? given[i] : given;
    echoes[i] = prompt.is_string() && !truncated ? prompt.get<std::string>()
                                                 : model.tokenizer->decode(generation.prompts[i]);
  }
  generation.label = read_given_label(fields, request);
  fields.log_unread();
  auto writer = std::make_unique<CompletionWriter>(model, options, generation, std::move(echoes));
  return start_reply(model, request, std::move(generation), options.stream, std::move(writer));
}

}  // namespace plait::openai
