// The order of ops/sample.h as that of integers, which kernels can reduce in any order.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace plait::xpu {

// The greater comes first. No token has either end.
using Rank = uint64_t;
inline constexpr Rank kBeforeAll = ~Rank{0};
inline constexpr Rank kAfterAll = 0;

inline float or_lowest(float logit) { return logit > -INFINITY ? logit : -INFINITY; }

inline Rank rank_of(float logit, int id) {
  const auto bits = std::bit_cast<uint32_t>(logit == 0 ? 0 : or_lowest(logit));
  return Rank{bits >> 31 != 0 ? ~bits : bits | 0x80000000U} << 32 | ~static_cast<uint32_t>(id);
}

inline int id_of(Rank rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

inline float logit_of(Rank rank) {
  const auto bits = static_cast<uint32_t>(rank >> 32);
  return std::bit_cast<float>(bits >> 31 != 0 ? bits & 0x7fffffffU : ~bits);
}

// Zero for the best, even when that is infinite.
inline float gap(float logit, float best) { return logit == best ? 0 : logit - best; }

}  // namespace plait::xpu
