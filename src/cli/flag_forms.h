// vLLM's other ways of writing flags, turned into plain ones. Each function throws ConfigError.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"

namespace plait {

// Afterwards every flag is `--long-name` or `--long-name=value`: short forms are spelt out, `_` is
// `-`, --config has been replaced by its file's settings, and dotted keys have become JSON.
std::vector<std::string> to_plain_flags(const std::vector<std::string>& arguments);

// The value of a flag that takes a JSON object.
Json parse_object_flag(std::string_view flag, const std::string& text);

// The name that `misspelt` is nearest to, or nothing if none is near.
std::string nearest_name(std::string_view misspelt, const std::vector<std::string>& names);

}  // namespace plait
