#include "server/conversation.h"

#include <optional>
#include <string>

#include "base/error.h"

namespace plait {
namespace {

// Whether the template reads a list of parts itself. One that does not would print the list.
bool reads_parts(const ChatTemplate& chat_template) {
  static const Json as_text = parse_json(R"([{"role": "user", "content": "?"}])");
  static const Json as_parts =
      parse_json(R"([{"role": "user", "content": [{"type": "text", "text": "?"}]}])");
  try {
    return chat_template.render(as_parts) == chat_template.render(as_text);
  } catch (const RequestError&) {
    return false;
  }
}

std::string join_parts(const Json& parts) {
  std::string text;
  for (const Json& part : parts) {
    if (&part != &parts.front()) text += '\n';
    text += part["text"].get_ref<const std::string&>();
  }
  return text;
}

// Rewrites what this template would not understand.
void adapt(Json& messages, const ChatTemplate& chat_template) {
  std::optional<bool> keeps_parts;
  for (Json& message : messages) {
    if (message["role"] == "developer" &&
        chat_template.source().find("developer") == std::string::npos) {
      message["role"] = "system";
    }
    Json& content = message["content"];
    if (!content.is_array()) continue;
    if (content.size() > 1 && !keeps_parts) keeps_parts = reads_parts(chat_template);
    if (content.size() <= 1 || !*keeps_parts) content = join_parts(content);
  }
}

}  // namespace

std::vector<int32_t> encode_conversation(const ServedModel& model, Conversation conversation) {
  const Tokenizer& tokenizer = model.tokenizer_for("messages");
  if (!model.chat_template) {
    throw RequestError(
        "This model has no chat template. Use /v1/completions, or start the server with "
        "--chat-template.",
        "messages");
  }
  adapt(conversation.messages, *model.chat_template);
  Json kwargs = model.template_kwargs ? *model.template_kwargs : Json::object();
  kwargs.update(conversation.template_kwargs);
  const std::string text = model.chat_template->render(
      conversation.messages, {.tools = &conversation.tools,
                              .add_generation_prompt = conversation.add_generation_prompt,
                              .continue_final_message = conversation.continue_final_message,
                              .kwargs = &kwargs});
  return tokenizer.encode(text, conversation.add_special_tokens);
}

}  // namespace plait
