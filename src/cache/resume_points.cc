#include "cache/resume_points.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace plait {
namespace {

constexpr double kPassedShare = 1.0 / 16;

// The nearest point before the node, or the root.
PrefixNode& point_before(const PrefixNode& node) {
  PrefixNode* earlier = node.parent;
  while (earlier->parent != nullptr && !earlier->point) earlier = earlier->parent;
  return *earlier;
}

// Whether one point is all that keeps the node's page on the device.
bool hangs_by_one(const PrefixNode& node) {
  return node.points_within[Tier::kDevice] == 1 && node.page.kept_blocks() > 0;
}

}  // namespace

ResumePoints::ResumePoints(BlockStore& store, PrefixTree& tree, int snapshot_blocks)
    : store_(store),
      tree_(tree),
      snapshot_blocks_(snapshot_blocks),
      half_life_blocks_(0.25 * store.pool(Tier::kDevice).total_blocks() +
                        0.25 * store.pool(Tier::kHost).total_blocks()) {}

// Since all points age alike, the order of these values holds as time passes.
double ResumePoints::log_worth(const PrefixNode& point) const {
  if (snapshot_blocks_ == 0) return point.last_use;
  const PrefixNode& before = point_before(point);
  int freed = snapshot_blocks_;
  for (const PrefixNode* node = &point; node != &before; node = node->parent) {
    if (node->points() == 1 && node->page.pins == 0) ++freed;
  }
  const bool passed = point.points() > 1 && point.children.size() == 1 && !point.boundary;
  return point.last_use +
         std::log2((passed ? kPassedShare : 1) * (point.depth - before.depth) / freed);
}

void ResumePoints::mark(PrefixNode& node) {
  if (node.point != Tier::kDevice) place(node, Tier::kDevice);
  touch(node);
  PrefixNode& before = point_before(node);
  if (!before.point) return;
  if (snapshot_blocks_ == 0 && before.snapshot.pins == 0) return place(before, std::nullopt);
  rerank(before);
}

void ResumePoints::touch(PrefixNode& point) {
  point.last_use = static_cast<double>(turnover_) / half_life_blocks_;
  rerank(point);
}

void ResumePoints::rerank(PrefixNode& point) {
  Ranking& ranking = rankings_[*point.point];
  ranking.erase(point.rank);
  point.rank = {log_worth(point), ++rankings_made_};
  ranking.emplace(point.rank, &point);
}

// A point gains worth when the one before it goes. That is noticed only here.
PrefixNode* ResumePoints::least(Tier tier) {
  while (true) {
    const auto found = std::ranges::find_if(
        rankings_[tier], [](const auto& entry) { return entry.second->snapshot.at_rest(); });
    if (found == rankings_[tier].end()) return nullptr;
    PrefixNode& point = *found->second;
    if (log_worth(point) <= point.rank.first) return &point;
    rerank(point);
  }
}

// The node is destroyed if nothing needs it then.
void ResumePoints::place(PrefixNode& node, std::optional<Tier> tier) {
  const std::optional<Tier> old = std::exchange(node.point, tier);
  if (old) rankings_[*old].erase(node.rank);
  for (PrefixNode* each = &node; each != nullptr; each = each->parent) {
    if (old) --each->points_within[*old];
    if (tier) ++each->points_within[*tier];
    settle(*each);
  }
  if (!tier) return tree_.prune(&node);
  rerank(node);
}

void ResumePoints::settle(PrefixNode& node) {
  if (Stored& snapshot = node.snapshot; snapshot.at_rest() && !snapshot.empty()) {
    if (!node.point) {
      store_.clear(snapshot);
    } else if (node.point == Tier::kHost && snapshot.on(Tier::kDevice)) {
      store_.move(node, snapshot, Tier::kHost);
    }
  }
  Stored& page = node.page;
  if (!page.at_rest() || page.empty()) return;
  if (page.written == 0 || node.points() == 0) return store_.clear(page);
  if (node.points_within[Tier::kDevice] > 0 || page.on(Tier::kHost)) return;
  // The points beyond a lost page are of no use until a prompt computes it again.
  if (store_.pool(Tier::kHost).free_blocks() == 0) return store_.clear(page);
  store_.move(node, page, Tier::kHost);
}

void ResumePoints::keep_all_but(PrefixNode& point, int pages) {
  PrefixNode* end = &point;
  for (; pages > 0 && hangs_by_one(*end); --pages) end = end->parent;
  if (end == &point || !hangs_by_one(*end)) return;
  end->last_use = point.last_use;
  place(*end, Tier::kDevice);
}

bool ResumePoints::evict(int shortfall) {
  PrefixNode* point = least(Tier::kDevice);
  if (point == nullptr) return false;
  if (snapshot_blocks_ == 0) keep_all_but(*point, shortfall);
  int pages = 0;
  int pages_of_others = 0;
  for (const PrefixNode* node = point; node != nullptr; node = node->parent) {
    if (!hangs_by_one(*node)) continue;
    ++pages;
    if (node->points_within[Tier::kHost] > 0) ++pages_of_others;
  }
  const bool moves = make_host_room(snapshot_blocks_ + pages, point);
  if (!moves) make_host_room(pages_of_others);
  place(*point, moves ? std::optional(Tier::kHost) : std::nullopt);
  return true;
}

bool ResumePoints::make_host_room(int blocks, const PrefixNode* rival) {
  const BlockPool& host = store_.pool(Tier::kHost);
  if (host.total_blocks() < std::max(blocks, 1)) return false;
  while (host.free_blocks() < blocks) {
    PrefixNode* point = least(Tier::kHost);
    if (point == nullptr || (rival != nullptr && point->rank.first > rival->rank.first))
      return false;
    place(*point, std::nullopt);
  }
  return true;
}

// The host's go first, or pages would be moved there for their sake.
void ResumePoints::drop_all(const std::function<bool(const PrefixNode&)>& chosen) {
  for (const Tier tier : {Tier::kHost, Tier::kDevice}) {
    for (auto next = rankings_[tier].begin(); next != rankings_[tier].end();) {
      PrefixNode& point = *(next++)->second;
      if (chosen(point)) place(point, std::nullopt);
    }
  }
}

}  // namespace plait
