// Which replica gets a prompt: the one with the least to do for it, counting what it must prefill
// and the requests that it has already.
//
// It remembers what it has sent where, and not what each cache has evicted since. A wrong guess
// costs a prefill, and changes no bit.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_set>
#include <vector>

#include "scheduler/spec.h"

namespace plait {

class Router {
 public:
  // An open request counts as so many tokens. So a prefix that all share, such as a system prompt,
  // soon spreads to every replica, while a long conversation stays where it is.
  static constexpr int kRequestTokens = 256;

  // Each replica's cache holds so many pages.
  Router(int replicas, size_t pages) : replicas_(replicas), pages_(pages) {}

  // `loads` are each replica's open requests.
  int route(const SequenceSpec& spec, std::span<const int> loads);
  void forget();

 private:
  // Hashes of prefixes that end a page. When the newer set is full, it takes the older one's place.
  struct Memory {
    std::unordered_set<uint64_t> newer;
    std::unordered_set<uint64_t> older;
    uint64_t requests = 0;
  };

  std::vector<Memory> replicas_;
  size_t pages_;
};

}  // namespace plait
