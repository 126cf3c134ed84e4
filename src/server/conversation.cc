#include "server/conversation.h"

#include <algorithm>

#include "base/error.h"
#include "base/format.h"
#include "server/limits.h"
#include "server/output_format.h"
#include "server/prompt_boundaries.h"
#include "text/deepseek/thinking.h"
#include "trace/span.h"

namespace plait {
namespace {

bool uses_deepseek(const ServedModel& model, const Conversation& conversation) {
  return model.chat && model.chat->is_deepseek() && !conversation.chat_template;
}

ChatFormat requested_format(const ServedModel& model, const std::string& source) {
  if (!model.options.trust_request_chat_template) {
    throw RequestError("`chat_template` needs a server started with --trust-request-chat-template.",
                       "chat_template");
  }
  try {
    return ChatFormat(ChatTemplate::from_text(source, model.tokenizer_folder));
  } catch (const ConfigError& error) {
    throw RequestError(error.what(), "chat_template");
  }
}

// With `boundaries`, it also finds those of prompt_boundaries.h.
std::string render(const ServedModel& model, Conversation& conversation,
                   std::vector<size_t>* boundaries = nullptr) {
  model.tokenizer_for("messages");
  if (!model.chat && !conversation.chat_template) {
    throw RequestError(
        "This model has no chat template. Use /v1/completions, or start the server with "
        "--chat-template.",
        "messages");
  }
  const ChatFormat format = conversation.chat_template
                                ? requested_format(model, *conversation.chat_template)
                                : *model.chat;
  format.adapt(conversation.messages);
  const Json kwargs = format.variables(model.template_kwargs.get(), conversation.template_kwargs);
  const bool hides_tools = conversation.tool_choice.mode == ToolChoice::kNone &&
                           model.options.exclude_tools_when_tool_choice_none;
  const ChatOptions options{.tools = hides_tools ? nullptr : &conversation.tools,
                            .add_generation_prompt = conversation.add_generation_prompt,
                            .continue_final_message = conversation.continue_final_message,
                            .kwargs = &kwargs};
  std::string prompt = format.render(conversation.messages, options);
  if (boundaries) {
    *boundaries = find_boundaries(format, conversation.messages, options, prompt);
  }
  return prompt;
}

ReasoningStart find_reasoning_start(const ServedModel& model, const Conversation& conversation,
                                    std::string_view prompt) {
  if (!conversation.continue_final_message) return reasoning_start(model.reasoning_format, prompt);
  // DeepSeek's encoder opens reasoning itself, and leaves it open if the message has nothing else.
  const std::string begun = uses_deepseek(model, conversation)
                                ? std::string(prompt)
                                : join_parts(conversation.messages.back()["content"]);
  const size_t opening = begun.rfind(kThinkOpen);
  const bool open =
      opening != std::string::npos && begun.find(kThinkClose, opening) == std::string::npos;
  return open && model.reasoning_format != ReasoningFormat::kNone ? ReasoningStart::kAtOnce
                                                                  : ReasoningStart::kNever;
}

ToolFormat choose_tool_format(const ServedModel& model, const Conversation& conversation) {
  const ToolChoice& choice = conversation.tool_choice;
  const bool must_call = choice.mode == ToolChoice::kRequired || choice.mode == ToolChoice::kNamed;
  if (must_call && conversation.tools.is_null()) {
    throw RequestError("`tool_choice` asks for a call, but there are no `tools`.", "tool_choice");
  }
  if (conversation.tools.is_null() || choice.mode == ToolChoice::kNone) return ToolFormat::kNone;
  if (model.tool_format != ToolFormat::kNone) return model.tool_format;
  if (must_call) return ToolFormat::kLlamaJson;  // The grammar teaches it.
  throw RequestError(
      "This model's chat template shows no known way to call tools. Start the server with "
      "--tool-call-parser, or set `tool_choice` to \"required\" or \"none\".",
      "tool_choice");
}

}  // namespace

void Conversation::add_system(const std::string& text) {
  if (text.empty()) return;
  if (messages.size() == 1 && messages[0]["role"] == "system") {
    messages[0]["content"].get_ref<std::string&>() += "\n\n" + text;
  } else {
    messages.push_back({{"role", "system"}, {"content", text}});
  }
}

Conversation start_conversation(Fields& fields, const ServedModel& model) {
  Conversation conversation{.answer_format = read_structured_outputs(fields)};
  if (model.chat) conversation.part_separator = model.chat->part_separator();
  if (const Json* kwargs = fields.object("chat_template_kwargs")) {
    require_at_most("chat_template_kwargs", kwargs->size(), "variables", kMaxTemplateVariables);
    conversation.template_kwargs = *kwargs;
  }
  if (const auto budget = fields.integer("thinking_token_budget", -1); budget >= 0) {
    if (model.reasoning_format == ReasoningFormat::kNone) {
      throw RequestError(
          "`thinking_token_budget` needs a model that reasons, or --reasoning-parser.",
          "thinking_token_budget");
    }
    conversation.thinking_budget = budget;
  }
  return conversation;
}

void read_effort(Fields& fields, std::string_view name, const ServedModel& model,
                 Conversation& conversation) {
  const Json* effort = fields.find(name);
  if (!effort) return;
  if (uses_deepseek(model, conversation)) {
    deepseek::read_effort(*effort, fields.path_of(name));
  } else {
    fields.one_of(name, kEfforts);
  }
  conversation.template_kwargs["reasoning_effort"] = *effort;
  conversation.template_kwargs.emplace("enable_thinking", *effort != "none");
}

std::vector<int32_t> encode_conversation(const ServedModel& model, Conversation conversation) {
  const trace::HostSpan span("tokenise");
  const std::string prompt = render(model, conversation);
  return model.tokenizer->encode(prompt, conversation.add_special_tokens);
}

void prepare_answer(const ServedModel& model, Conversation conversation,
                    GenerationRequest& request) {
  // Without recurrent state, a prompt can resume at any page.
  const bool takes_snapshots = model.engine->memory().state_blocks > 0;
  std::vector<size_t> boundaries;
  const std::string prompt = render(model, conversation, takes_snapshots ? &boundaries : nullptr);
  request.prompts = {model.tokenizer->encode(prompt, conversation.add_special_tokens)};
  request.boundaries = tokens_before(boundaries, request.prompts.front(), *model.tokenizer);

  Parsing& parsing = request.parsing;
  parsing.reasoning = find_reasoning_start(model, conversation, prompt);
  parsing.tool_format = choose_tool_format(model, conversation);
  parsing.single_call = !conversation.tool_choice.parallel;
  Json format = std::move(conversation.answer_format);
  if (parsing.tool_format != ToolFormat::kNone) {
    format = with_calls(std::move(format), parsing.tool_format, conversation.tools,
                        conversation.tool_choice);
    parsing.tools = std::make_shared<const Json>(std::move(conversation.tools));
  }
  constrain(model, format, request);
  // A call in the midst of reasoning would have escaped the grammar.
  parsing.ending_calls = format.is_null() ? parsing.tool_format : ToolFormat::kNone;
  if (parsing.reasoning != ReasoningStart::kNever) {
    request.constraints.reasoning = {*model.tokenizer, parsing.reasoning, parsing.ending_calls,
                                     conversation.thinking_budget};
  }
}

}  // namespace plait
