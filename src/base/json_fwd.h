// The JSON type by name, for headers. Source files that use it include base/json.h.
#pragma once

#include <nlohmann/json_fwd.hpp>

namespace plait {

// Keeps the order of keys, which prompts depend on. Keys are searched linearly.
using Json = nlohmann::ordered_json;

}  // namespace plait
