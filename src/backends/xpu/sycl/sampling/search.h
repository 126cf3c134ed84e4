// Finding where a prefix of the order ends, without sorting. One work-group of kSearchers takes a
// row, and narrows the place down a byte of the rank at a time, by histograms of integers.
#pragma once

#include "backends/xpu/sycl/sampling/order.h"
#include "backends/xpu/sycl/thread.h"
#include "ops/best_logits.h"
#include "ops/sample.h"

namespace plait::xpu {

inline constexpr int kSearchers = kLanes * kMostSubGroups;  // One for each value of a byte.

// A range of logits, or a list of them.
struct Tokens {
  const float* logits = nullptr;
  int first = 0;
  int count = 0;
  const TokenLogit* list = nullptr;
  float nan = -INFINITY;  // What a NaN counts as.

  template <typename Body>
  void for_each(Thread thread, const Body& body) const {
    for (int i = thread.index(); i < count; i += kSearchers) {
      const TokenLogit token = list != nullptr ? list[i] : TokenLogit{first + i, logits[i]};
      if (token.token >= 0)
        body(rank_of(sycl::isnan(token.logit) ? nan : token.logit, token.token));
    }
  }

  // Of a range.
  bool sound(Thread thread) const {
    bool all = true;
    for (int i = thread.index(); i < count; i += kSearchers) all &= is_sound(logits[i]);
    return sycl::all_of_group(thread.group(), all);
  }
};

class Search {
 public:
  struct Memory {
    std::array<uint32_t, kSearchers> counts;
    // Weights have 64 bits, which local memory cannot add at once.
    std::array<uint32_t, kSearchers> lows;
    std::array<uint32_t, kSearchers> highs;
    uint64_t before;  // The weight before the bin in which the prefix ends.
    uint32_t bin;
    uint32_t settled;
    std::array<Rank, kBestTokens> leaders;
    uint32_t leader_count;
  };

  Search(Thread thread, Memory& memory, const Tokens& tokens)
      : thread_(thread), memory_(memory), tokens_(tokens) {}

  const Tokens& tokens() const { return tokens_; }

  Rank best() const {
    Rank best = kAfterAll;
    tokens_.for_each(thread_, [&](Rank rank) { best = std::max(best, rank); });
    return thread_.max_group(best);
  }

  // The shortest prefix whose `weight(rank)` reaches `target`, which is above 0, has the ranks from
  // this one up. All tokens together must reach it.
  template <typename Weight>
  Rank cut(uint64_t target, const Weight& weight) const {
    const int own = thread_.index();
    Rank prefix = 0;
    for (int shift = 56; shift >= 0; shift -= 8) {
      memory_.counts[own] = memory_.lows[own] = memory_.highs[own] = 0;
      thread_.barrier();
      tokens_.for_each(thread_, [&](Rank rank) {
        if ((rank ^ prefix) >> shift < kSearchers) add(~rank >> shift & 0xff, weight(rank));
      });
      thread_.barrier();
      const uint64_t sum = uint64_t{memory_.highs[own]} << 32 | memory_.lows[own];
      const uint64_t before =
          sycl::exclusive_scan_over_group(thread_.group(), sum, sycl::plus<uint64_t>());
      if (before < target && before + sum >= target) {
        memory_.before = before;
        memory_.bin = own;
        memory_.settled = memory_.counts[own] == 1;
      }
      thread_.barrier();
      prefix |= Rank{0xff - memory_.bin} << shift;
      target -= memory_.before;
      if (memory_.settled != 0) break;
    }
    return prefix;
  }

  // For the first `count` tokens, which is above 0.
  Rank cut(int count) const {
    if (count >= tokens_.count) return kAfterAll;
    return count == 1 ? best() : cut(count, [](Rank) { return uint64_t{1}; });
  }

  // The first `count` of a range, from 1 to kBestTokens, in no order. They last until the next
  // call.
  std::span<const Rank> leaders(int count) const {
    const Rank least = cut(count);
    thread_.barrier();
    if (thread_.index() == 0) memory_.leader_count = 0;
    thread_.barrier();
    tokens_.for_each(thread_, [&](Rank rank) {
      if (rank >= least) memory_.leaders[LocalAtomic<uint32_t>(memory_.leader_count)++] = rank;
    });
    thread_.barrier();
    return {memory_.leaders.data(), memory_.leader_count};
  }

 private:
  void add(uint32_t bin, uint64_t weight) const {
    const auto low = static_cast<uint32_t>(weight);
    ++LocalAtomic<uint32_t>(memory_.counts[bin]);
    const bool carry = LocalAtomic<uint32_t>(memory_.lows[bin]).fetch_add(low) + low < low;
    const auto high = static_cast<uint32_t>(weight >> 32) + (carry ? 1 : 0);
    if (high != 0) LocalAtomic<uint32_t>(memory_.highs[bin]) += high;
  }

  Thread thread_;
  Memory& memory_;
  Tokens tokens_;
};

}  // namespace plait::xpu
