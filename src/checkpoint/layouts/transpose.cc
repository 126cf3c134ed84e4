#include "checkpoint/layouts/transpose.h"

#include <algorithm>
#include <cstring>

#include "base/portable.h"

namespace plait {
namespace {

// A tile's side is a cache line of words, so that each line is fetched once on either side.
constexpr int kTile = 16;

template <typename T>
T load(const uint8_t* data, size_t index) {
  T value;
  std::memcpy(&value, data + index * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
void transpose_elements(const Columns& from, T* out) {
  const size_t height = from.height;
  const size_t width = from.width;
  for (size_t top = 0; top < height; top += kTile) {
    const size_t bottom = std::min(top + kTile, height);
    for (int n = 0; n < from.count; ++n) {
      for (size_t k = top; k < bottom; ++k) {
        out[n * height + k] = load<T>(from.data, k * width + from.first + n);
      }
    }
  }
}

// Exchanges the off-diagonal blocks of side kSide, within every block of twice that side.
template <int kSide, uint32_t kLowBlocks>
void swap_blocks(std::array<uint32_t, 8>& words) {
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) {
    if ((i & kSide) != 0) continue;
    const uint32_t differences = ((words[i] >> 4 * kSide) ^ words[i + kSide]) & kLowBlocks;
    words[i] ^= differences << 4 * kSide;
    words[i + kSide] ^= differences;
  }
}

}  // namespace

void transpose(const Columns& from, size_t element_bytes, void* out) {
  if (element_bytes == 2) return transpose_elements(from, static_cast<uint16_t*>(out));
  transpose_elements(from, static_cast<uint32_t*>(out));
}

void transpose_awq(const Columns& from, uint32_t* out) {
  const size_t in_words = ceil_div(from.width, 8);
  const size_t out_words = from.height / 8;
  const int end = from.first + from.count;
  for (size_t top = 0; top < out_words; top += kTile) {
    for (int column = from.first / 8 * 8; column < end; column += 8) {
      for (size_t word = top; word < std::min(top + kTile, out_words); ++word) {
        std::array<uint32_t, 8> words;  // 8 × 8 nibbles.
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i) {
          words[i] = load<uint32_t>(from.data, (8 * word + i) * in_words + column / 8);
        }
        swap_blocks<4, 0x0000ffff>(words);
        swap_blocks<2, 0x00ff00ff>(words);
        swap_blocks<1, 0x0f0f0f0f>(words);
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i) {
          const int row = column + i - from.first;
          if (row >= 0 && row < from.count) out[row * out_words + word] = words[kAwqNibble[i]];
        }
      }
    }
  }
}

}  // namespace plait
