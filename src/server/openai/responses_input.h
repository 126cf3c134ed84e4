// From a Responses request to a conversation.
#pragma once

#include <map>
#include <string>

#include "server/conversation.h"

namespace plait::openai {

// A model sees every tool as a plain function. This is how the client declared it.
struct DeclaredTool {
  std::string name;
  std::string name_space;
  bool custom = false;  // It takes free text, which the model passes as `input`.
};

struct ResponsesInput {
  Conversation conversation;
  std::map<std::string, DeclaredTool> tools;  // By the function's name.
};

// Throws RequestError.
ResponsesInput read_responses_input(Fields& fields, const ServedModel& model);

}  // namespace plait::openai
