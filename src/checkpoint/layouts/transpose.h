// Transposes out of a mapped file, which need not be aligned. Each takes columns `first` to
// `first + count` of a matrix [height, width], and writes them as the rows of one [count, height].
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace plait {

struct Columns {
  const uint8_t* data = nullptr;
  int height = 0;
  int width = 0;
  int first = 0;
  int count = 0;
};

// Of each eight columns that AWQ packs in a word, column i is in this nibble.
inline constexpr std::array kAwqNibble{0, 4, 1, 5, 2, 6, 3, 7};

// Elements of 2 or 4 bytes.
void transpose(const Columns& from, size_t element_bytes, void* out);

// Nibbles, from AWQ's order to the even one in the low half of a byte. `height` is a multiple of 8.
void transpose_awq(const Columns& from, uint32_t* out);

}  // namespace plait
