// The one conversation that every chat API converts to, and its prompt.
#pragma once

#include <cstdint>
#include <vector>

#include "base/json.h"
#include "server/served_model.h"

namespace plait {

struct Conversation {
  // In the shape that templates expect. `content` is text, or a list of {"type": "text", "text"}
  // parts, and a tool call's `arguments` is an object.
  Json messages = Json::array();
  Json tools;  // Null, or a list in OpenAI's shape.
  Json template_kwargs = Json::object();
  bool add_generation_prompt = true;
  bool continue_final_message = false;
  bool add_special_tokens = false;  // Templates write their own.
};

// Throws RequestError.
std::vector<int32_t> encode_conversation(const ServedModel& model, Conversation conversation);

}  // namespace plait
