// How ranks are arranged. A rank is a process with one device. Ranks are numbered by replica, then
// by pipeline stage, then by tensor part, so those that talk most are neighbours.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "ops/collectives.h"

namespace plait {

// The kinds of group that a rank is in.
enum class Axis : uint8_t { kTensor, kContext, kPipeline };

inline constexpr std::array kAxes{Axis::kTensor, Axis::kContext, Axis::kPipeline};
inline constexpr int kMostRanks = 1024;

// The ranks of a group.
struct Members {
  int first = 0;
  int size = 1;
  int stride = 1;

  int place_of(int rank) const { return (rank - first) / stride; }
};

struct Layout {
  int tensor = 1;
  int pipeline = 1;
  int data = 1;
  int context = 1;  // Ranks of a tensor group that share one copy of the cache.
  int interleave = 1;
  bool whole_experts = false;

  int replica_ranks() const { return tensor * pipeline; }
  int ranks() const { return data * replica_ranks(); }
  Members members(Axis axis, int rank) const;

  bool operator==(const Layout&) const = default;
};

// Throws ConfigError for sizes that fit no model.
void check(const Layout& layout);

// For people: "TP4, DCP2, PP2".
std::string describe(const Layout& layout);

// A rank's transports, by axis. Null for a group of one.
using Transports = std::array<Transport*, kAxes.size()>;

}  // namespace plait
