// How many tokens went to each expert.
#pragma once

#include <filesystem>
#include <string>

namespace plait::trace {

// A table for each layer, without the drafter's and without rejected drafts. Throws ConfigError.
std::string describe_expert_load(const std::filesystem::path& trace);

}  // namespace plait::trace
