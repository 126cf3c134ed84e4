// The transport between CPU ranks of one host.
#pragma once

#include <memory>

#include "base/descriptor.h"
#include "parallel/layout.h"

namespace plait {

// Memory for all the groups of a layout, which each rank must inherit. Both throw ConfigError.
Descriptor make_shared_memory(const Layout& layout);
// Its calls return when they are done. One that waits for a rank that has died never does.
std::unique_ptr<Transport> join_shared_memory(const Descriptor& memory, const Layout& layout,
                                              Axis axis, int rank);

}  // namespace plait
