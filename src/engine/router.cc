#include "engine/router.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <utility>

#include "base/hash.h"

namespace plait {
namespace {

std::vector<uint64_t> hash_prefixes(const SequenceSpec& spec) {
  std::vector<uint64_t> hashes;
  if (!spec.cache_scope) return hashes;
  uint64_t hash = std::hash<std::string>()(*spec.cache_scope);
  for (size_t i = 0; i < spec.prompt.size(); ++i) {
    hash = keyed_bits(hash, spec.prompt[i]);
    if ((i + 1) % kPageTokens == 0) hashes.push_back(hash);
  }
  return hashes;
}

}  // namespace

int Router::route(const SequenceSpec& spec, std::span<const int> loads) {
  const std::vector<uint64_t> hashes = hash_prefixes(spec);
  const int chosen =
      std::ranges::min(std::views::iota(0, static_cast<int>(loads.size())), {}, [&](int i) {
        const Memory& memory = replicas_[i];
        const auto missing = std::ranges::find_if(hashes, [&](uint64_t hash) {
          return !memory.newer.contains(hash) && !memory.older.contains(hash);
        });
        return std::pair(
            (hashes.end() - missing) * kPageTokens + int64_t{loads[i]} * kRequestTokens,
            memory.requests);
      });
  Memory& memory = replicas_[chosen];
  ++memory.requests;
  if (memory.newer.size() >= pages_) memory.older = std::exchange(memory.newer, {});
  memory.newer.insert(hashes.begin(), hashes.end());
  return chosen;
}

void Router::forget() { std::ranges::fill(replicas_, Memory()); }

}  // namespace plait
