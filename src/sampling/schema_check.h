// Finds the parts of a JSON schema that XGrammar would pass over without a word.
#pragma once

#include "base/json_fwd.h"

namespace plait {

// For every schema in a structural tag's format. Throws Error, naming the keyword.
void check_schemas_in(const Json& format);

}  // namespace plait
