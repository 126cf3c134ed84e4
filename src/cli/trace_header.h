// What a trace says of the run that it is from.
#pragma once

#include "base/json_fwd.h"
#include "cli/startup.h"

namespace plait {

// Its `arguments` load the same model in the same layout, and hold nothing else.
Json describe_run(const ModelFlags& flags, const ModelInfo& model, Backend& backend);
// Whether an argument is of that kind. A trace may come from anyone, and must not set other flags.
bool loads_model(std::string_view argument);

}  // namespace plait
