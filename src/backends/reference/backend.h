// The judge in tests: every op as its contract states it, in FP64, rounded only where that says so.
#pragma once

#include <memory>

#include "ops/backend.h"

namespace plait::reference {

std::unique_ptr<Backend> make_backend();

}  // namespace plait::reference
