// OpenAI's API, with vLLM's additions. Handlers throw RequestError.
#pragma once

#include <string>
#include <string_view>

#include "server/http/message.h"
#include "server/served_model.h"

namespace plait::openai {

http::Response chat_completions(const ServedModel& model, const http::Request& request);
http::Response completions(const ServedModel& model, const http::Request& request);
http::Response responses(const ServedModel& model, const http::Request& request);
http::Response embeddings(const ServedModel& model, const http::Request& request);
http::Response score(const ServedModel& model, const http::Request& request);
http::Response rerank(const ServedModel& model, const http::Request& request);
http::Response models(const ServedModel& model, const http::Request& request);
http::Response tokenize(const ServedModel& model, const http::Request& request);
http::Response detokenize(const ServedModel& model, const http::Request& request);

std::string error_body(int status, std::string_view message, std::string_view param = {});

}  // namespace plait::openai
