// Checks at start-up of what no machine without an Intel GPU can test. Each runs products in every
// format and attention over both kinds of cache, and says what first went wrong, if anything did.
#pragma once

#include <optional>
#include <string>

#include "ops/backend.h"

namespace plait::xpu {

// The two must agree but for the order of their sums, and the candidate's rows must have the same
// bits in a batch of any size.
std::optional<std::string> find_difference(Backend& candidate, Backend& trusted);

// Replays of a graph must give the bits of the ops themselves, also when their inputs change.
std::optional<std::string> find_replay_fault(Backend& backend);

}  // namespace plait::xpu
