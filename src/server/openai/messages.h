// OpenAI's messages and tools, as a conversation.
#pragma once

#include "server/conversation.h"
#include "server/fields.h"

namespace plait::openai {

// `messages`, `tools`, and the fields that steer the template. Throws RequestError.
Conversation read_conversation(Fields& fields);

}  // namespace plait::openai
