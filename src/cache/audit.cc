// Cache::audit: every count, worked out again from the tree and the leases.
#include <algorithm>
#include <unordered_map>

#include "base/error.h"
#include "cache/cache.h"

namespace plait {
namespace {

struct Expected {
  int page_pins = 0;
  int snapshot_pins = 0;
  int pending = 0;
  ByTier<int> points{};
};

}  // namespace

void Cache::audit(std::span<const std::pair<const Claim*, const Lease*>> leases) const {
  ByTier<std::vector<int>> owners;
  for (const Tier tier : kTiers) owners[tier].resize(store_.pool(tier).total_blocks());
  std::unordered_map<const PrefixNode*, Expected> expected;

  for (const auto& [claim, lease] : leases) {
    for (const BlockId block : lease->state_blocks) ++owners[Tier::kDevice].at(block);
    for (size_t i = claim->nodes.size(); i < lease->pages.size(); ++i) {
      ++owners[Tier::kDevice].at(lease->pages[i]);
    }
    for (const PrefixNode* node : claim->nodes) {
      PLAIT_CHECK(node->page.blocks[Tier::kDevice].at(0) == lease->pages.at(node->depth - 1));
      ++expected[node].page_pins;
      if (node->depth > lease->passed_pages) ++expected[node].pending;
    }
    if (lease->source != nullptr) ++expected[lease->source].snapshot_pins;
    for (const Lease::Pin& pin : lease->snapshots) ++expected[pin.node].snapshot_pins;
  }

  int kept = 0;
  int pinned_snapshots = 0;
  tree_.for_each([&](const PrefixNode& node) {
    Expected& own = expected[&node];
    if (node.point) ++own.points[*node.point];
    PLAIT_CHECK(own.page_pins == node.page.pins && own.snapshot_pins == node.snapshot.pins);
    PLAIT_CHECK(own.pending == node.pending && own.points == node.points_within);
    // Nothing stays without a reason, and a point has its snapshot.
    PLAIT_CHECK(node.page.kept_blocks() == 0 || own.points[Tier::kDevice] > 0);
    PLAIT_CHECK(node.page.empty() || !node.page.at_rest() || node.points() > 0);
    PLAIT_CHECK(node.snapshot.empty() || !node.snapshot.at_rest() || node.point);
    PLAIT_CHECK(!node.point || std::ssize(node.snapshot.blocks[*node.point]) == state_blocks_);
    PLAIT_CHECK(!node.children.empty() || node.ends > 0 || node.point || node.page.moving() ||
                node.snapshot.moving());
    for (const Tier tier : kTiers) {
      for (const BlockId block : node.page.blocks[tier]) ++owners[tier].at(block);
      for (const BlockId block : node.snapshot.blocks[tier]) ++owners[tier].at(block);
      expected[node.parent].points[tier] += own.points[tier];
    }
    kept += node.page.kept_blocks() + node.snapshot.kept_blocks();
    pinned_snapshots += node.snapshot.pins;
  });

  PLAIT_CHECK(kept == store_.kept() && pinned_snapshots == pinned_snapshots_);
  for (const Tier tier : kTiers) {
    for (BlockId block = 0; block < std::ssize(owners[tier]); ++block) {
      PLAIT_CHECK(owners[tier][block] == (store_.pool(tier).is_held(block) ? 1 : 0));
    }
  }
}

}  // namespace plait
