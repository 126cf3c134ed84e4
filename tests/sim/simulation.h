// The real scheduler and cache under random limits, loads, cancels and timings, all from one seed.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace plait::sim {

// Bugs between the scheduler and the device, which the simulation must notice.
enum class Fault : uint8_t {
  kNone,
  kSnapshotARowEarly,
  kOneBlockNotRestored,
  kTransferLandsEarly,  // The cache is told before the copy is made.
  kSaltIgnored,
  kResetIgnored,
  kOneDraftTooMany,  // The host takes the draw after a rejected draft.
  kReachOneShort,
};

// How often each hard case came up, so that a test cannot pass by missing them.
using Coverage = std::map<std::string, uint64_t>;

// What went wrong, or nothing. A broken invariant stops the process instead.
std::string simulate(uint64_t seed, Fault fault, Coverage& coverage);

}  // namespace plait::sim
