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
  ChatWriter(const ServedModel& model, const ReplyOptions& options, int choices, bool named_call)
      : Writer(model, options, "chatcmpl-",
               options.stream ? "chat.completion.chunk" : "chat.completion"),
        calls_(choices),
        named_call_(named_call) {}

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
    if (update.ending && update.ending->called && !named_call_)
      choice["finish_reason"] = "tool_calls";
    Json message = options_.stream ? Json::object()
                                   : Json{{"role", "assistant"},
                                          {"content", nullptr},
                                          {"refusal", nullptr},
                                          {"reasoning", nullptr}};
    const std::string content = join(update.parts, Part::kContent);
    if (!content.empty() || update.parts.empty()) message["content"] = content;
    // Clients know one name or the other.
    if (const std::string reasoning = join(update.parts, Part::kReasoning); !reasoning.empty()) {
      message["reasoning"] = reasoning;
      message["reasoning_content"] = reasoning;
    }
    if (Json calls = describe_calls(update); !calls.empty())
      message["tool_calls"] = std::move(calls);
    choice[options_.stream ? "delta" : "message"] = std::move(message);
    if (!options_.stream) describe_prompt(generation, update, reply);
  }

  Json describe_calls(const ChoiceUpdate& update) {
    Json calls = Json::array();
    int& count = calls_[update.choice];
    for (const auto& [kind, text] : update.parts) {
      if (kind != Part::kCall && kind != Part::kArguments) continue;
      if (kind == Part::kCall) {
        calls.push_back({{"id", "call_" + random_label()},
                         {"type", "function"},
                         {"function", {{"name", text}, {"arguments", ""}}}});
        ++count;
      } else {
        (calls.empty() ? calls.emplace_back() : calls.back())["function"]["arguments"] = text;
      }
      if (options_.stream) calls.back()["index"] = count - 1;
    }
    return calls;
  }

  // Once, with whichever choice comes first.
  void describe_prompt(const Generation& generation, const ChoiceUpdate& update, Json& reply) {
    if (std::exchange(prompt_described_, true)) return;
    if (options_.return_token_ids) reply["prompt_token_ids"] = generation.prompt_of(update.choice);
    if (const auto top = options_.prompt_logprobs) {
      reply["prompt_logprobs"] = logprobs_.for_prompt(update.prompt_scores, *top);
    }
  }

  std::vector<int> calls_;  // So far, for each choice.
  const bool named_call_;
  bool prompt_described_ = false;
};

std::optional<int> read_logprobs(Fields& fields, const ServedModel& model) {
  const int top = read_logprob_count(fields, "top_logprobs", model).value_or(0);
  if (fields.boolean("logprobs").value_or(false)) return top;
  if (top > 0) throw RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs");
  return std::nullopt;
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

  read_logprob_tokens(fields, model, generation.sampling);

  Conversation conversation = read_conversation(fields, model);
  auto writer = std::make_unique<ChatWriter>(model, options, generation.n,
                                             conversation.tool_choice.mode == ToolChoice::kNamed);
  prepare_answer(model, std::move(conversation), generation);
  truncate_prompts(fields, model, generation);
  generation.label = read_given_label(fields, request);
  fields.log_unread();
  return start_reply(model, request, std::move(generation), options.stream, std::move(writer));
}

}  // namespace plait::openai
