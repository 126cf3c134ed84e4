// Chat templates: a conversation to a prompt, byte for byte as transformers renders it.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/json_fwd.h"

namespace plait {

struct ChatOptions {
  const Json* tools = nullptr;  // An array in OpenAI's shape. Absent or null gives `none`.
  bool add_generation_prompt = true;
  // Ends the prompt with the last message's text, so that the model carries on from there.
  bool continue_final_message = false;
  const Json* kwargs = nullptr;  // An object of further variables, such as enable_thinking.
};

// Immutable: copies share the parsed template, and any thread may render.
class ChatTemplate {
 public:
  // The first of chat_template.jinja, `chat_template` in tokenizer_config.json (text, or a list of
  // named templates) and chat_template.json. Empty if the folder has none. Throws ConfigError.
  static std::optional<ChatTemplate> load(const std::filesystem::path& folder);

  // `folder`, if given, supplies bos_token, eos_token and their kin. Throws ConfigError with the
  // line of a syntax error.
  static ChatTemplate from_text(std::string_view source, const std::filesystem::path& folder = {});

  // `messages` is an array, which the template sees unchanged: tool-call arguments that it expects
  // as objects must be parsed already. Any failure, raise_exception included, is a RequestError.
  std::string render(const Json& messages, const ChatOptions& options = {}) const;

  // The default template's text.
  const std::string& source() const;

 private:
  struct Parts;

  explicit ChatTemplate(std::shared_ptr<const Parts> parts);

  std::shared_ptr<const Parts> parts_;
};

}  // namespace plait
