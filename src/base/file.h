// Reading whole files.
#pragma once

#include <filesystem>
#include <string>

namespace plait {

// Throws ConfigError with the path and the system's reason.
std::string read_file(const std::filesystem::path& path);

}  // namespace plait
