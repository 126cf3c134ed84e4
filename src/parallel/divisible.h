// Refusing a layout that does not divide a model, with the sizes that would.
#pragma once

#include <functional>

#include "parallel/layout.h"

namespace plait {

// outline(layout, rank) plans that rank's shard, and throws ConfigError if it cannot. So does this.
void require_divisible(const Layout& layout,
                       const std::function<void(const Layout&, int)>& outline);

}  // namespace plait
