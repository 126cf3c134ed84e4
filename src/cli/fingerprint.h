// The settings and files that all ranks must agree on. Those of the server are rank 0's alone.
#pragma once

#include <filesystem>
#include <span>

#include "cli/startup.h"

namespace plait {

// Other kernels would round otherwise, and ranks would then choose different tokens. Even the cards
// of one host can differ in them.
Fingerprint::value_type kernels_of(const Backend& backend);

// `folders` are the model's and its drafter's, which may be empty.
Fingerprint fingerprint_of(const ModelFlags& flags, Backend& backend,
                           std::span<const std::filesystem::path> folders);

}  // namespace plait
