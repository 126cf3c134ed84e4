// The whole pages of every prompt that waits, runs or has left something in the cache, as a tree.
// A node is found by comparing its tokens, so nothing can collide.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cache/block_store.h"
#include "ops/state.h"

namespace plait {

struct PrefixScope;

struct PrefixNode {
  using Children = std::map<std::array<int32_t, kPageTokens>, std::unique_ptr<PrefixNode>>;

  PrefixScope* scope = nullptr;
  PrefixNode* parent = nullptr;
  Children::iterator entry;  // In the parent.
  Children children;
  int depth = 0;  // The pages up to its end. A root has none.
  int ends = 0;   // Claims whose last whole page this is.

  Stored page;
  Stored snapshot;  // Of the state after the page.
  int wanted = 0;   // Claims that ask for a snapshot here.
  int pending = 0;  // Running prompts that have yet to compute the page.

  // See ResumePoints.
  std::optional<Tier> point;
  ByTier<int> points_within{};  // Its own included.
  bool boundary = false;        // The last prompt to pass here named it as one.
  double last_use = 0;
  std::pair<double, uint64_t> rank;

  int points() const { return points_within[Tier::kDevice] + points_within[Tier::kHost]; }
};

// Prompts share work only within a scope.
struct PrefixScope {
  std::string name;
  PrefixNode root;
  int claims = 0;
  bool open = true;  // Whether new prompts find it.
  std::list<PrefixScope>::iterator entry;
};

// A prompt's path. Its nodes exist for as long as it does, with or without blocks.
struct Claim {
  PrefixScope* scope = nullptr;    // Null if the prompt shares nothing.
  std::vector<PrefixNode*> nodes;  // Node i is page i.
  std::vector<PrefixNode*> wanted;
};

class PrefixTree {
 public:
  PrefixTree() = default;
  ~PrefixTree();
  PrefixTree(const PrefixTree&) = delete;
  PrefixTree& operator=(const PrefixTree&) = delete;

  Claim claim(const std::string& scope, std::span<const int32_t> tokens);
  void drop(const Claim& claim);
  // Removes the node if nothing needs it, then likewise its parent.
  void prune(PrefixNode* node);
  // No later claim meets an earlier one.
  void close_scopes();

  // Children come before their parent.
  void for_each(const std::function<void(const PrefixNode&)>& visit) const;

 private:
  std::list<PrefixScope> scopes_;
  std::map<std::string, PrefixScope*> open_;
};

}  // namespace plait
