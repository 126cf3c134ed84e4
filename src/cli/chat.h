// `plait chat`: a conversation in the terminal.
#pragma once

#include <optional>
#include <string>

#include "cli/running_model.h"

namespace plait {

struct ChatFlags {
  RequestFlags requests;
  std::string system_prompt;
  std::optional<float> temperature;
  std::optional<int> max_tokens;
};

// Answers each line of standard input, and returns the exit status.
int run_chat(const ModelFlags& model_flags, const ChatFlags& flags, Launch& launch);

}  // namespace plait
