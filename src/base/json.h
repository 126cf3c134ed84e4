// JSON values and files.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string_view>

#include "base/json_fwd.h"

namespace plait {

// Throws Error with the position of the fault. Compiled once, unlike Json::parse.
Json parse_json(std::string_view text);

// Throws ConfigError, naming the file.
Json read_json_file(const std::filesystem::path& path);

}  // namespace plait
