#include "cache/block_store.h"

#include <utility>

#include "base/error.h"

namespace plait {

class BlockStore::Recount {
 public:
  Recount(BlockStore& store, const Stored& stored) : store_(store), stored_(stored) { count(-1); }
  ~Recount() { count(1); }
  Recount(const Recount&) = delete;
  Recount& operator=(const Recount&) = delete;

 private:
  void count(int sign) const {
    store_.kept_ += sign * stored_.kept_blocks();
    if (!stored_.moving()) return;
    store_.moving_ += sign;
    if (stored_.pins > 0) return;
    store_.in_transit_ += sign * static_cast<int>(stored_.blocks[Tier::kDevice].size());
  }

  BlockStore& store_;
  const Stored& stored_;
};

BlockStore::BlockStore(int device_blocks, int host_blocks)
    : pools_{{BlockPool(device_blocks), BlockPool(host_blocks)}} {}

void BlockStore::pin(Stored& stored) {
  const Recount recount(*this, stored);
  ++stored.pins;
}

void BlockStore::unpin(Stored& stored) {
  PLAIT_CHECK(stored.pins > 0);
  const Recount recount(*this, stored);
  --stored.pins;
}

void BlockStore::allocate(Stored& stored, int count) {
  PLAIT_CHECK(!stored.on(Tier::kDevice));
  const Recount recount(*this, stored);
  pools_[Tier::kHost].give_back(stored.blocks[Tier::kHost]);
  pools_[Tier::kDevice].take(count, stored.blocks[Tier::kDevice]);
  stored.written = 0;
}

void BlockStore::clear(Stored& stored) {
  PLAIT_CHECK(stored.at_rest());
  const Recount recount(*this, stored);
  for (const Tier tier : kTiers) pools_[tier].give_back(stored.blocks[tier]);
  stored.written = 0;
}

void BlockStore::move(PrefixNode& owner, Stored& stored, Tier to) {
  const std::vector<BlockId>& from = stored.blocks[other_than(to)];
  PLAIT_CHECK(!from.empty() && !stored.on(to));
  const Recount recount(*this, stored);
  pools_[to].take(static_cast<int>(from.size()), stored.blocks[to]);
  Transfer& transfer = lanes_[to].gathered;
  transfer.moves.push_back({&owner, &stored});
  for (size_t i = 0; i < from.size(); ++i)
    transfer.copies.push_back({from[i], stored.blocks[to][i]});
}

std::span<const BlockCopy> BlockStore::start_transfer(Tier to) {
  Lane& lane = lanes_[to];
  if (!lane.under_way.copies.empty()) return {};
  std::swap(lane.under_way, lane.gathered);
  return lane.under_way.copies;
}

PrefixNode* BlockStore::land(Tier to) {
  Lane& lane = lanes_[to];
  PLAIT_CHECK(!lane.under_way.copies.empty());
  if (lane.under_way.moves.empty()) {
    lane.under_way.copies.clear();
    ++lane.landed;
    return nullptr;
  }
  const Move move = lane.under_way.moves.back();
  lane.under_way.moves.pop_back();
  const Recount recount(*this, *move.stored);
  pools_[other_than(to)].give_back(move.stored->blocks[other_than(to)]);
  return move.owner;
}

uint64_t BlockStore::ticket(Tier to) const {
  const Lane& lane = lanes_[to];
  return lane.landed + (lane.under_way.copies.empty() ? 0 : 1) +
         (lane.gathered.copies.empty() ? 0 : 1);
}

}  // namespace plait
