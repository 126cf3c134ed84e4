// The request fields that every dialect takes. Each function throws RequestError.
#pragma once

#include <string>

#include "server/fields.h"
#include "server/generation.h"
#include "server/http/message.h"

namespace plait {

// A `model` that is given must be one of ours, and ours must be for this task.
void check_model(Fields& fields, const ServedModel& model,
                 std::optional<Task> task = Task::kGenerate);

// Fields that would change the answer, and that Plait cannot obey.
void refuse_unimplemented(Fields& fields, std::string_view except = {});

// The caller's own label for the request, which may be empty.
std::string read_given_label(Fields& fields, const http::Request& request);
// That, or a random one.
std::string read_label(Fields& fields, const http::Request& request);
std::string random_label();

// All but the prompts, the answer's length and format, and logprobs. `stop_field` holds strings.
GenerationRequest read_generation(Fields& fields, const ServedModel& model,
                                  std::string_view stop_field = "stop");

// Of those, `priority` and `cache_salt` alone.
void read_scheduling(Fields& fields, GenerationRequest& request);

// Text, token ids, or a list of either.
std::vector<std::vector<int32_t>> read_prompts(Fields& fields, const std::string& name,
                                               const ServedModel& model);

// Applies `truncate_prompt_tokens` once the prompts and max_tokens are known. True if it cut any.
bool truncate_prompts(Fields& fields, const ServedModel& model, GenerationRequest& request);

}  // namespace plait
