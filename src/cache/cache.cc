#include "cache/cache.h"

#include <algorithm>
#include <bit>
#include <ranges>
#include <utility>

#include "base/error.h"

namespace plait {
namespace {

// With a host tier, this share of the device's blocks is kept free, since eviction takes time.
constexpr int kReserveShare = 16;

// Along a long prompt, snapshots add at most half to the size of its pages.
int sparse_period_pages(int state_blocks) {
  return static_cast<int>(std::bit_ceil(std::max(2U * state_blocks, 16U)));
}

}  // namespace

Cache::Cache(const CacheOptions& options, int state_blocks)
    : options_(options),
      state_blocks_(state_blocks),
      store_(options.blocks, options.host_blocks),
      points_(store_, tree_, state_blocks) {}

Claim Cache::claim(const std::string& scope, std::span<const int32_t> prompt,
                   std::span<const int> boundaries) {
  Claim claim = tree_.claim(scope, prompt);
  // The last row always runs, for its logits.
  const int last = static_cast<int>(prompt.size()) - 1;
  const auto want = [&](int position) {
    const int pages = std::min(position, last) / kPageTokens;
    if (pages > 0) ++claim.wanted.emplace_back(claim.nodes[pages - 1])->wanted;
  };
  for (const int boundary : boundaries) want(boundary);
  for (PrefixNode* node : claim.nodes) {
    const bool named = std::ranges::count(claim.wanted, node) > 0;
    const bool was_named = std::exchange(node->boundary, named);
    if (node->point && named) points_.touch(*node);
    if (node->point && was_named && !named) points_.rerank(*node);
  }
  want(last);
  return claim;
}

void Cache::drop(const Claim& claim) {
  if (claim.scope == nullptr) return;
  for (PrefixNode* node : claim.wanted) --node->wanted;
  if (claim.scope->claims == 1 && (!options_.keeps || !claim.scope->open)) {
    points_.drop_all([&](const PrefixNode& point) { return point.scope == claim.scope; });
  }
  tree_.drop(claim);
}

void Cache::forget() {
  tree_.close_scopes();
  points_.drop_all([](const PrefixNode&) { return true; });
}

Match Cache::match(const Claim& claim, int most_pages, int pages) const {
  // A snapshot and its copy may not fit beside the longest sequences.
  if (2 * state_blocks_ + pages > options_.blocks) return {};
  Match match;
  bool whole = true;
  bool fresh = false;
  for (const PrefixNode* node : claim.nodes | std::views::take(most_pages)) {
    whole = whole && node->page.written != 0;
    fresh = fresh || node->page.written == step_;
    if (whole && (state_blocks_ == 0 || node->point)) {
      match = {node->depth, fresh || node->snapshot.written == step_};
    } else if (node->pending > 0) {
      match.grows = true;
    }
  }
  return match;
}

Room Cache::lease(const Claim& claim, int hit_pages, int pages, int margin, Lease& lease) {
  PrefixNode* source = hit_pages > 0 ? claim.nodes[hit_pages - 1] : nullptr;
  int needed = state_blocks_ + pages;
  int own_kept = 0;
  for (const PrefixNode* node : claim.nodes) {
    if (node->page.moving()) return Room::kSoon;
    if (node->page.on(Tier::kDevice)) --needed;
    own_kept += node->page.kept_blocks();
  }
  if (source != nullptr) {
    if (source->snapshot.moving()) return Room::kSoon;
    if (source->snapshot.on(Tier::kHost)) needed += state_blocks_;
    own_kept += source->snapshot.kept_blocks();
  }
  if (store_.unpinned() - own_kept < needed + margin) return Room::kNone;

  for (PrefixNode* node : claim.nodes) store_.pin(node->page);
  if (source != nullptr) {
    pin_snapshot(*source);
    source->snapshot.on(Tier::kHost) ? points_.touch(*source) : points_.mark(*source);
  }
  if (make_room(needed) != Room::kNow) {
    if (source != nullptr) unpin_snapshot(*source);
    unpin_pages(claim);
    return Room::kSoon;
  }

  lease = {.passed_pages = hit_pages, .source = source};
  const auto bring_back = [&](PrefixNode& node, Stored& stored) {
    if (!stored.on(Tier::kHost)) return;
    store_.move(node, stored, Tier::kDevice);
    lease.ticket = store_.ticket(Tier::kDevice);
  };
  for (PrefixNode* node : claim.nodes) {
    if (node->depth <= hit_pages) {
      bring_back(*node, node->page);
    } else {
      ++node->pending;
      if (!node->page.on(Tier::kDevice)) store_.allocate(node->page, 1);
    }
    lease.pages.push_back(node->page.blocks[Tier::kDevice].front());
  }
  if (source != nullptr && source->point == Tier::kHost) {
    bring_back(*source, source->snapshot);
    points_.mark(*source);
  }
  BlockPool& pool = store_.pool(Tier::kDevice);
  pool.take(pages - static_cast<int>(claim.nodes.size()), lease.pages);
  pool.take(state_blocks_, lease.state_blocks);
  return Room::kNow;
}

bool Cache::wants_snapshot(const PrefixNode& node) const {
  return state_blocks_ > 0 && node.snapshot.empty() &&
         (node.wanted > 0 || node.children.size() > 1 ||
          (options_.keeps && node.depth % sparse_period_pages(state_blocks_) == 0));
}

std::vector<int> Cache::wanted_snapshots(const Claim& claim, int start, int end) const {
  std::vector<int> positions;
  const int end_page = std::min(end / kPageTokens, static_cast<int>(claim.nodes.size()));
  for (int page = start / kPageTokens; page < end_page; ++page) {
    if (wants_snapshot(*claim.nodes[page])) positions.push_back((page + 1) * kPageTokens);
  }
  return positions;
}

std::optional<std::vector<NewSnapshot>> Cache::advance(const Claim& claim, Lease& lease,
                                                       int earliest, int end, int margin,
                                                       std::vector<BlockCopy>& copies) {
  const int end_page = std::min(end / kPageTokens, static_cast<int>(claim.nodes.size()));
  const auto passed = std::span(claim.nodes).first(end_page).subspan(lease.passed_pages);
  // If not all have room, the last save the most.
  std::vector<PrefixNode*> chosen;
  int blocks = 0;
  for (PrefixNode* node : std::views::reverse(passed)) {
    if (node->depth * kPageTokens < earliest) break;
    if (!wants_snapshot(*node) || store_.unpinned() < blocks + state_blocks_ + margin) continue;
    chosen.push_back(node);
    blocks += state_blocks_;
  }
  if (make_room(blocks) != Room::kNow) return std::nullopt;

  if (PrefixNode* source = std::exchange(lease.source, nullptr)) {
    for (int i = 0; i < state_blocks_; ++i) {
      copies.push_back({source->snapshot.blocks[Tier::kDevice][i], lease.state_blocks[i]});
    }
    lease.snapshots.push_back({source, step_});
  }
  for (PrefixNode* node : passed) {
    --node->pending;
    if (node->page.written == 0) node->page.written = step_;
  }
  lease.passed_pages = end_page;
  points_.turn_over(blocks + static_cast<int>(passed.size()));

  std::vector<NewSnapshot> snapshots;
  for (PrefixNode* node : std::views::reverse(chosen)) {
    pin_snapshot(*node);
    store_.allocate(node->snapshot, state_blocks_);
    node->snapshot.written = step_;
    points_.mark(*node);
    lease.snapshots.push_back({node, step_});
    snapshots.push_back({node->depth * kPageTokens, node->snapshot.blocks[Tier::kDevice]});
  }
  return snapshots;
}

Room Cache::add_page(Lease& lease) {
  const Room room = make_room(1);
  if (room == Room::kNow) store_.pool(Tier::kDevice).take(1, lease.pages);
  return room;
}

void Cache::retire(Lease& lease, uint64_t step) {
  for (; !lease.snapshots.empty() && lease.snapshots.front().step <= step;
       lease.snapshots.pop_front()) {
    unpin_snapshot(*lease.snapshots.front().node);
  }
}

void Cache::release(const Claim& claim, Lease& lease) {
  PLAIT_CHECK(lease.snapshots.empty());
  if (lease.source != nullptr) unpin_snapshot(*lease.source);
  const auto passed = std::span(claim.nodes).first(lease.passed_pages);
  for (PrefixNode* node : claim.nodes | std::views::drop(passed.size())) --node->pending;
  if (state_blocks_ == 0 && !passed.empty()) points_.mark(*passed.back());
  unpin_pages(claim);
  // The next turn of a conversation comes after its answer, however long that took.
  const auto last = std::find_if(passed.rbegin(), passed.rend(),
                                 [](const PrefixNode* node) { return node->point.has_value(); });
  if (last != passed.rend()) points_.touch(**last);

  lease.pages.erase(lease.pages.begin(), lease.pages.begin() + std::ssize(claim.nodes));
  store_.pool(Tier::kDevice).give_back(lease.pages);
  store_.pool(Tier::kDevice).give_back(lease.state_blocks);
  lease = {};
}

void Cache::pin_snapshot(PrefixNode& node) {
  store_.pin(node.snapshot);
  ++pinned_snapshots_;
}

void Cache::unpin_snapshot(PrefixNode& node) {
  store_.unpin(node.snapshot);
  --pinned_snapshots_;
  points_.settle(node);
}

void Cache::unpin_pages(const Claim& claim) {
  // These must follow the points that went to the host while they were pinned.
  points_.make_host_room(static_cast<int>(std::ranges::count_if(claim.nodes, [](const auto* node) {
    return node->page.pins == 1 && node->page.on(Tier::kDevice) &&
           node->points_within[Tier::kDevice] == 0 && node->points_within[Tier::kHost] > 0;
  })));
  for (PrefixNode* node : claim.nodes) {
    store_.unpin(node->page);
    points_.settle(*node);
  }
}

Room Cache::make_room(int blocks) {
  if (store_.unpinned() < blocks) return Room::kNone;
  const auto shortfall = [&] { return blocks - store_.free() - store_.in_transit(); };
  while (shortfall() > 0 && points_.evict(shortfall())) {
  }
  return store_.free() >= blocks ? Room::kNow : Room::kSoon;
}

void Cache::tidy() {
  const int reserve = options_.host_blocks > 0 ? options_.blocks / kReserveShare : 0;
  const int most_kept = std::clamp(store_.unpinned() - reserve, 0, options_.most_kept_blocks);
  while (store_.kept() > most_kept && points_.evict(store_.kept() - most_kept)) {
  }
}

void Cache::finish_transfer(Tier to) {
  while (PrefixNode* node = store_.land(to)) {
    points_.settle(*node);
    tree_.prune(node);
  }
}

int Cache::kept_blocks(Tier tier) const {
  const BlockPool& host = store_.pool(Tier::kHost);
  return tier == Tier::kDevice ? store_.kept() : host.total_blocks() - host.free_blocks();
}

}  // namespace plait
