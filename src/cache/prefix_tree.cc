#include "cache/prefix_tree.h"

#include <algorithm>
#include <ranges>

namespace plait {
namespace {

// Parents first. A long prompt is too deep for recursion.
template <typename Node>
std::vector<Node*> nodes_under(Node& root) {
  std::vector<Node*> nodes{&root};
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const auto& [tokens, child] : nodes[i]->children) nodes.push_back(child.get());
  }
  return nodes;
}

bool is_needed(const PrefixNode& node) {
  return !node.children.empty() || node.ends > 0 || node.point || !node.page.empty() ||
         !node.snapshot.empty();
}

}  // namespace

PrefixTree::~PrefixTree() {
  for (PrefixScope& scope : scopes_) {
    const std::vector<PrefixNode*> nodes = nodes_under(scope.root);
    for (PrefixNode* node : std::views::reverse(nodes)) node->children.clear();
  }
}

Claim PrefixTree::claim(const std::string& scope, std::span<const int32_t> tokens) {
  PrefixScope*& found = open_[scope];
  if (found == nullptr) {
    found = &scopes_.emplace_front();
    found->name = scope;
    found->root.scope = found;
    found->entry = scopes_.begin();
  }
  Claim claim{.scope = found};
  PrefixNode* node = &found->root;
  for (; tokens.size() >= kPageTokens; tokens = tokens.subspan(kPageTokens)) {
    PrefixNode::Children::key_type page;
    std::copy_n(tokens.begin(), kPageTokens, page.begin());
    const auto [entry, is_new] = node->children.try_emplace(page);
    if (is_new) {
      entry->second = std::make_unique<PrefixNode>(
          PrefixNode{.scope = found, .parent = node, .entry = entry, .depth = node->depth + 1});
    }
    node = claim.nodes.emplace_back(entry->second.get());
  }
  ++node->ends;
  ++found->claims;
  return claim;
}

void PrefixTree::drop(const Claim& claim) {
  PrefixNode* last = claim.nodes.empty() ? &claim.scope->root : claim.nodes.back();
  --last->ends;
  --claim.scope->claims;
  prune(last);
}

void PrefixTree::prune(PrefixNode* node) {
  while (!is_needed(*node)) {
    if (node->parent == nullptr) {
      if (node->scope->open) open_.erase(node->scope->name);
      scopes_.erase(std::list<PrefixScope>::iterator(node->scope->entry));
      return;
    }
    const auto entry = node->entry;
    node = node->parent;
    node->children.erase(entry);
  }
}

void PrefixTree::close_scopes() {
  for (PrefixScope& scope : scopes_) scope.open = false;
  open_.clear();
}

void PrefixTree::for_each(const std::function<void(const PrefixNode&)>& visit) const {
  for (const PrefixScope& scope : scopes_) {
    const std::vector<const PrefixNode*> nodes = nodes_under(scope.root);
    for (const PrefixNode* node : std::views::reverse(nodes)) visit(*node);
  }
}

}  // namespace plait
