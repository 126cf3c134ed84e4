// The blocks of cached pages and snapshots: on the device, on the host, or on their way.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "cache/block_pool.h"
#include "ops/device.h"

namespace plait {

enum class Tier : uint8_t { kDevice, kHost };

inline constexpr std::array kTiers{Tier::kDevice, Tier::kHost};

constexpr Tier other_than(Tier tier) { return tier == Tier::kDevice ? Tier::kHost : Tier::kDevice; }

template <typename T>
struct ByTier : std::array<T, kTiers.size()> {
  T& operator[](Tier tier) { return this->at(static_cast<size_t>(tier)); }
  const T& operator[](Tier tier) const { return this->at(static_cast<size_t>(tier)); }
};

struct PrefixNode;

// A page or a snapshot. Only a BlockStore changes its blocks and pins.
struct Stored {
  ByTier<std::vector<BlockId>> blocks;
  int pins = 0;          // Sequences that need it to stay.
  uint64_t written = 0;  // The step that first wrote it, or 0.

  bool on(Tier tier) const { return !blocks[tier].empty(); }
  bool empty() const { return !on(Tier::kDevice) && !on(Tier::kHost); }
  bool moving() const { return on(Tier::kDevice) && on(Tier::kHost); }
  bool at_rest() const { return pins == 0 && !moving(); }
  // What evicting it would free on the device.
  int kept_blocks() const { return at_rest() ? static_cast<int>(blocks[Tier::kDevice].size()) : 0; }
};

// Moves to a tier are gathered into a transfer, and each tier has at most one under way.
class BlockStore {
 public:
  BlockStore(int device_blocks, int host_blocks);

  BlockPool& pool(Tier tier) { return pools_[tier]; }
  const BlockPool& pool(Tier tier) const { return pools_[tier]; }

  // The device's blocks that nobody has pinned are free, or kept, or in transit.
  int free() const { return pools_[Tier::kDevice].free_blocks(); }
  int kept() const { return kept_; }
  int in_transit() const { return in_transit_; }
  int unpinned() const { return free() + kept_ + in_transit_; }

  void pin(Stored& stored);
  void unpin(Stored& stored);
  // Gives it blocks on the device, yet to be written, in place of any on the host.
  void allocate(Stored& stored, int count);
  void clear(Stored& stored);
  // The tier must have room.
  void move(PrefixNode& owner, Stored& stored, Tier to);

  // Empty if there is nothing to move, or a transfer is under way. It lasts until that has landed.
  std::span<const BlockCopy> start_transfer(Tier to);
  // Completes one move of that transfer, and returns its owner. Null once all have landed.
  PrefixNode* land(Tier to);
  // The count of landed transfers at which all that is moving now will be there.
  uint64_t ticket(Tier to) const;
  uint64_t landed(Tier to) const { return lanes_[to].landed; }
  bool still() const { return moving_ == 0; }

 private:
  struct Move {
    PrefixNode* owner;
    Stored* stored;
  };
  struct Transfer {
    std::vector<Move> moves;
    std::vector<BlockCopy> copies;
  };
  struct Lane {
    Transfer gathered;
    Transfer under_way;
    uint64_t landed = 0;
  };

  // Keeps the counts true while a Stored changes.
  class Recount;

  ByTier<BlockPool> pools_;
  ByTier<Lane> lanes_;
  int kept_ = 0;
  int in_transit_ = 0;
  int moving_ = 0;
};

}  // namespace plait
