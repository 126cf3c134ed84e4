// A model that is ready for requests, as `plait serve` and `plait chat` need it.
#pragma once

#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "cli/model_task.h"
#include "cli/startup.h"
#include "server/served_model.h"

namespace plait {

// What writes prompts, short of --chat-template: the folder's template, or the built-in encoder.
enum class TokenizerMode : uint8_t { kAuto, kHf, kDeepSeekV41 };

// How requests are turned into tokens, and what they default to.
struct RequestFlags {
  std::vector<std::string> served_model_names;
  std::string tokenizer;  // A folder or hub name. Empty: the model's own.
  TokenizerMode tokenizer_mode = TokenizerMode::kAuto;
  bool skip_tokenizer_init = false;
  std::string chat_template;  // A file, or the text itself.
  std::string default_chat_template_kwargs;
  std::string generation_config = "auto";  // Or "vllm" for neutral settings, or a folder.
  std::string override_generation_config;
  // Absent: what the chat template or the encoder teaches.
  std::optional<ReasoningFormat> reasoning_parser;
  std::optional<ToolFormat> tool_call_parser;
  std::string reasoning_config;
  TaskFlags task;
  ApiOptions api;
};

class RunningModel {
 public:
  enum class Needs : uint8_t { kNothing, kChatTemplate };

  // Loads everything, and reports on it. Throws ConfigError.
  RunningModel(const ModelFlags& model_flags, const RequestFlags& request_flags, Needs needs,
               Launch& launch);

  const ServedModel& served() const { return served_; }

  // Every generation, now or later, ends with an error.
  void abort_generations() { shutdown_.request_stop(); }

 private:
  Startup startup_;
  std::unique_ptr<trace::Recorder> recorder_;
  std::stop_source shutdown_;
  ServedModel served_;
  std::optional<Engine> engine_;
};

}  // namespace plait
