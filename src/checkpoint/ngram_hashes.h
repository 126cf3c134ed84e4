// The constants of Engram's hashes, which a checkpoint does not store.
#pragma once

#include <cstdint>
#include <vector>

namespace plait {

// Odd numbers whose products with any of the `tokens` ids fit 63 bits. They come from NumPy's
// default generator, seeded by the layer's number.
std::vector<uint64_t> ngram_multipliers(int layer, int count, int tokens);

// The least prime that is at least `least`.
uint64_t prime_from(uint64_t least);

}  // namespace plait
