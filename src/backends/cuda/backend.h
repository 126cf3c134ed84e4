// The back end for NVIDIA GPUs.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "ops/backend.h"

namespace plait::cuda {

// Why there is no GPU to run on, with the cure; nothing when there is one. Needs no driver.
std::optional<std::string> unavailable_reason();

// On the first visible GPU. Throws ConfigError when there is none.
std::unique_ptr<Backend> make_backend();

}  // namespace plait::cuda
