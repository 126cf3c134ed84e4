// From a Chat Completions request to a conversation. Each function throws RequestError.
#pragma once

#include <string>

#include "server/conversation.h"

namespace plait::openai {

Conversation read_conversation(Fields& fields, const ServedModel& model);

// These two serve the Responses API as well.
Json read_content(const Json* value, const std::string& path);
ToolChoice read_tool_choice(Fields& fields);

}  // namespace plait::openai
