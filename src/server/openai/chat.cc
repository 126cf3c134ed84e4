// POST /v1/chat/completions
#include <memory>
#include <utility>

#include "base/json.h"
#include "server/openai/messages.h"
#include "server/openai/routes.h"
#include "server/openai/writer.h"

namespace plait::openai {
namespace {

class ChatWriter : public Writer {
 public:
  ChatWriter(const ServedModel& model, const ReplyOptions& options)
      : Writer(model, options, "chatcmpl-",
               options.stream ? "chat.completion.chunk" : "chat.completion") {}

  // The role waits for the first token, because load generators time the first chunk.
  std::string events(const Generation& generation, const ChoiceUpdate& update) override {
    if (!update.first) return Writer::events(generation, update);
    Json reply = envelope();
    describe_prompt(generation, update, reply);
    Json choice = blank_choice(update.choice);
    choice["delta"] = {{"role", "assistant"}, {"content", ""}};
    const Usage usage{.prompt_tokens = generation.usage_of(update.choice).prompt_tokens};
    return chunk(std::move(reply), std::move(choice), usage) + Writer::events(generation, update);
  }

 private:
  void describe(const Generation& generation, const ChoiceUpdate& update, Json& choice,
                Json& reply) override {
    if (generation.request().sampling.logprobs) {
      choice["logprobs"] = logprobs_.for_chat(update.scores);
    }
    if (options_.stream) {
      choice["delta"]["content"] = update.text;
      return;
    }
    choice["message"] = {{"role", "assistant"}, {"content", update.text}};
    describe_prompt(generation, update, reply);
  }

  // Once, with whichever choice comes first.
  void describe_prompt(const Generation& generation, const ChoiceUpdate& update, Json& reply) {
    if (std::exchange(prompt_described_, true)) return;
    if (options_.return_token_ids) reply["prompt_token_ids"] = generation.prompt_of(update.choice);
    if (const auto top = options_.prompt_logprobs) {
      reply["prompt_logprobs"] = logprobs_.for_prompt(update.prompt_scores, *top);
    }
  }

  bool prompt_described_ = false;
};

std::optional<int> read_logprobs(Fields& fields, const ServedModel& model) {
  const int top = read_logprob_count(fields, "top_logprobs", model).value_or(0);
  if (fields.boolean("logprobs").value_or(false)) return top;
  if (top > 0) throw RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs");
  return std::nullopt;
}

// A client that expects `tool_calls` would take a call's raw text for the answer.
void refuse_tool_calls(Fields& fields, const Conversation& conversation) {
  fields.boolean("parallel_tool_calls");
  const Json* choice = fields.find("tool_choice");
  if (choice && *choice == "none") return;
  if (conversation.tools.is_null() && (!choice || *choice == "auto")) return;
  throw RequestError(
      "Parsing tool calls is not implemented in Plait. With `tool_choice` set to \"none\" the "
      "model sees the tools, and any call that it makes comes back as text.",
      "tool_choice");
}

}  // namespace

http::Response chat_completions(const ServedModel& model, const http::Request& request) {
  const Json body = parse_body(request.body);
  Fields fields(body);
  check_model(fields, model);
  refuse_unimplemented(fields);
  if (fields.boolean("echo").value_or(false)) {
    throw RequestError("`echo` is not implemented for chat. Use /v1/completions.", "echo");
  }

  const ReplyOptions options = read_reply_options(fields, model, request);
  GenerationRequest generation = read_generation(fields, model);
  generation.sampling.logprobs = read_logprobs(fields, model);
  generation.sampling.prompt_logprobs = options.prompt_logprobs;
  generation.max_tokens = fields.integer("max_tokens", 1);
  if (const auto limit = fields.integer("max_completion_tokens", 1)) generation.max_tokens = limit;

  Conversation conversation = read_conversation(fields);
  refuse_tool_calls(fields, conversation);
  generation.prompts.push_back(encode_conversation(model, std::move(conversation)));
  truncate_prompts(fields, model, generation);
  fields.log_unread();
  return start_reply(model, request, std::move(generation), options.stream,
                     std::make_unique<ChatWriter>(model, options));
}

}  // namespace plait::openai
