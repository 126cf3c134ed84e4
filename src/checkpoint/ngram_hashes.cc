#include "checkpoint/ngram_hashes.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

namespace plait {
namespace {

using Wide = unsigned __int128;

constexpr uint32_t fold(uint32_t word) { return word ^ word >> 16; }

struct Hasher {
  uint32_t constant;
  uint32_t multiplier;

  uint32_t operator()(uint32_t word) {
    word ^= constant;
    constant *= multiplier;
    return fold(word * constant);
  }
};

// NumPy's SeedSequence, for a seed of one word.
std::array<uint64_t, 4> spread_seed(uint32_t seed) {
  Hasher in{0x43b0d7e5, 0x931e8875};
  std::array<uint32_t, 4> pool{in(seed), in(0), in(0), in(0)};
  for (size_t from = 0; from < pool.size(); ++from) {
    for (size_t to = 0; to < pool.size(); ++to) {
      if (to != from) pool[to] = fold(0xca01f9dd * pool[to] - 0x4973f715 * in(pool[from]));
    }
  }
  Hasher out{0x8b51f9dd, 0x58f38ded};
  std::array<uint64_t, 4> words{};
  for (size_t i = 0; i < 2 * words.size(); ++i) {
    words[i / 2] |= uint64_t{out(pool[i % pool.size()])} << i % 2 * 32;
  }
  return words;
}

class Pcg64 {
 public:
  explicit Pcg64(const std::array<uint64_t, 4>& seed)
      : increment_(2 * join(seed[2], seed[3]) + 1), state_(increment_ + join(seed[0], seed[1])) {
    next();
  }

  // Lemire's method.
  uint64_t below(uint64_t bound) {
    for (;;) {
      const Wide product = Wide{next()} * bound;
      if (static_cast<uint64_t>(product) >= -bound % bound)
        return static_cast<uint64_t>(product >> 64);
    }
  }

 private:
  static constexpr Wide join(uint64_t high, uint64_t low) { return Wide{high} << 64 | low; }

  uint64_t next() {
    state_ = state_ * join(0x2360ed051fc65da4, 0x4385df649fccf645) + increment_;
    return std::rotr(static_cast<uint64_t>(state_ >> 64 ^ state_), static_cast<int>(state_ >> 122));
  }

  Wide increment_;
  Wide state_;
};

}  // namespace

std::vector<uint64_t> ngram_multipliers(int layer, int count, int tokens) {
  Pcg64 generator(spread_seed(10007 * layer));
  std::vector<uint64_t> multipliers(count);
  for (uint64_t& multiplier : multipliers) {
    multiplier = 2 * generator.below(std::numeric_limits<int64_t>::max() / tokens / 2) + 1;
  }
  return multipliers;
}

uint64_t prime_from(uint64_t least) {
  for (uint64_t number = std::max<uint64_t>(least, 2);; ++number) {
    uint64_t divisor = 2;
    while (divisor * divisor <= number && number % divisor != 0) ++divisor;
    if (divisor * divisor > number) return number;
  }
}

}  // namespace plait
