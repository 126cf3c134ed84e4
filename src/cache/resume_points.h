// What the cache keeps, and what it gives up first.
//
// A point is a node at which a later prompt can resume. It holds the node's snapshot, and every
// page that leads to it. Each point is in one tier; a page is on the device if any point beyond it
// is, and is freed when none is left. A model without snapshots can resume at any page, and its
// points only mark the ends of what is kept.
//
// A point's worth is the pages that a hit there saves over the point before it, for each block that
// evicting it frees. That halves each time a quarter of the cache turns over, and counts a
// sixteenth once prompts have gone straight past it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>

#include "cache/prefix_tree.h"

namespace plait {

class ResumePoints {
 public:
  ResumePoints(BlockStore& store, PrefixTree& tree, int snapshot_blocks);

  // Makes the node a point on the device, used just now. Its snapshot must be there, or on its way.
  void mark(PrefixNode& node);
  void touch(PrefixNode& point);
  // After something that its worth depends on has changed.
  void rerank(PrefixNode& point);
  // Ages all points, for blocks that have entered the cache.
  void turn_over(int blocks) { turnover_ += blocks; }

  // Moves the device's least point to the host, or drops it. False if none can go now. Without
  // snapshots, no more than `shortfall` pages go.
  bool evict(int shortfall);
  void drop_all(const std::function<bool(const PrefixNode&)>& chosen);
  // Drops the host's least points until it has room, but none that is worth more than `rival`.
  bool make_host_room(int blocks, const PrefixNode* rival = nullptr);

  // Frees what the node holds, or starts moving it to the host, if it is no longer needed here.
  void settle(PrefixNode& node);

 private:
  using Ranking = std::map<std::pair<double, uint64_t>, PrefixNode*>;

  double log_worth(const PrefixNode& point) const;
  PrefixNode* least(Tier tier);
  void place(PrefixNode& node, std::optional<Tier> tier);
  void keep_all_but(PrefixNode& point, int pages);

  BlockStore& store_;
  PrefixTree& tree_;
  const int snapshot_blocks_;
  const double half_life_blocks_;
  int64_t turnover_ = 0;
  uint64_t rankings_made_ = 0;  // Breaks ties.
  ByTier<Ranking> rankings_;
};

}  // namespace plait
