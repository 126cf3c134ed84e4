// Telling copies of a checkpoint apart without reading them whole.
#pragma once

#include <cstdint>
#include <filesystem>

namespace plait {

// Of config.json and, with `weights`, of each safetensors file's name, its size, and samples from
// all over it. Throws ConfigError.
uint64_t digest_checkpoint(const std::filesystem::path& folder, bool weights);

}  // namespace plait
