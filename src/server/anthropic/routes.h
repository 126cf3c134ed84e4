// Anthropic's Messages API. Handlers throw RequestError.
#pragma once

#include <string>
#include <string_view>

#include "server/conversation.h"
#include "server/http/message.h"

namespace plait::anthropic {

http::Response messages(const ServedModel& model, const http::Request& request);
http::Response count_tokens(const ServedModel& model, const http::Request& request);

Conversation read_conversation(Fields& fields, const ServedModel& model);
std::string error_body(int status, std::string_view message);

}  // namespace plait::anthropic
