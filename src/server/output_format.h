// What an answer must look like, as the `format` of an XGrammar structural tag. Null is anything.
// Every function throws RequestError.
#pragma once

#include <string>

#include "base/json_fwd.h"
#include "server/conversation.h"

namespace plait {

// vLLM's `structured_outputs`, and the older `guided_` fields.
Json read_structured_outputs(Fields& fields);

// OpenAI's `response_format`, or the like at `path` in another dialect. It goes into `format`,
// which must still be null unless this one is plain text.
void read_response_format(const Json* value, const std::string& path, Json& format);

// Adds what the choice of tools demands.
Json with_calls(Json format, ToolFormat syntax, const Json& tools, const ToolChoice& choice);

// Compiles the format into the request.
void constrain(const ServedModel& model, const Json& format, GenerationRequest& request);

}  // namespace plait
