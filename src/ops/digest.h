// Digests: a few numbers that stand for a row of a tensor or a piece of state, for back ends that
// watch another. The op writes nothing else.
#pragma once

#include <bit>
#include <cmath>

#include "base/hash.h"
#include "base/tensor.h"
#include "ops/batch.h"

namespace plait {

inline constexpr int32_t kNoPosition = -1;

// The four figures are over the finite elements, and are zero if there is none.
struct alignas(8) Digest {
  uint64_t hash;  // The sum of mix64(2³² · (index + 1) + bits) over all elements.
  float least;
  float greatest;
  float norm;  // Euclidean, summed in any order, and at most the largest float.
  // Their sum, each with the sign that is_negated gives its index, and likewise bounded. Between
  // two rows it differs by about the norm of their difference, even if one only reorders the other.
  float sketch;
  int32_t non_finite;
  int32_t position;  // Of state: its last. With kNoPosition, the rest is undefined.
};

PLAIT_HOST_DEVICE constexpr bool is_negated(uint32_t index) {
  return (mix64(uint64_t{index} + 1) & 1) != 0;
}

// A digest in the making. Those of separate elements can be joined in any order.
struct DigestSum {
  uint64_t hash = 0;
  double squares = 0;
  double sketch = 0;
  float least = INFINITY;
  float greatest = -INFINITY;
  int32_t non_finite = 0;

  PLAIT_HOST_DEVICE void add(uint32_t index, uint32_t bits, float value) {
    hash += mix64((uint64_t{index} + 1) << 32 | bits);
    if (value > -INFINITY && value < INFINITY) {
      join({0, double{value} * value, is_negated(index) ? -value : value, value, value});
    } else {
      ++non_finite;
    }
  }

  PLAIT_HOST_DEVICE void join(const DigestSum& other) {
    hash += other.hash;
    squares += other.squares;
    sketch += other.sketch;
    least = other.least < least ? other.least : least;
    greatest = other.greatest > greatest ? other.greatest : greatest;
    non_finite += other.non_finite;
  }

  PLAIT_HOST_DEVICE Digest finish(int position) const {
    if (least > greatest) return {hash, 0, 0, 0, 0, non_finite, position};
    return {hash,       least + 0.0F, greatest + 0.0F, bounded(sqrt(squares)), bounded(sketch),
            non_finite, position};
  }

  PLAIT_HOST_DEVICE static float bounded(double value) {
    constexpr double kLargest = 0x1.fffffep127;
    return static_cast<float>(value > kLargest ? kLargest : value < -kLargest ? -kLargest : value);
  }
};

// out[i] is the digest of item i, for i < x.rows. An item is x.cols elements of x.dtype, or for
// kUnits so many from the start of each unit. State is read as it lies, in the back end's layout.
struct DigestArgs {
  enum Kind : uint8_t {
    kRows,   // The rows of x. Their position is 0.
    kPages,  // For each of the batch's rows, the page that it settles, if any. No draft does that.
    kUnits,  // For each of the batch's sequences, its ring or recurrent state.
  };

  Kind kind = kRows;
  Tensor x;  // BF16, F16, F32, E4M3, I32 or U8.
  Batch batch;
  PagedState pages;
  FixedState state;
  int units = 1;
  Digest* out = nullptr;  // On the device.

  PLAIT_HOST_DEVICE int position(int item) const {
    if (kind == kRows) return 0;
    if (slot(item) == kPaddingSlot) return kNoPosition;
    const SeqInfo seq = batch.seqs[kind == kUnits ? item : batch.rows[item].seq];
    const int settled = seq.start + seq.rows - seq.drafts;
    if (kind == kUnits) return settled > 0 ? settled - 1 : kNoPosition;
    const int own = batch.rows[item].position;
    const int last = (own + 1) / kPageTokens * kPageTokens - 1;
    const int first = own == seq.start ? own - seq.recalled : own;
    return own < settled && last >= first ? last : kNoPosition;
  }

  // The elements `first`, first + step and so on, of an item that has this position.
  PLAIT_HOST_DEVICE DigestSum sum(int item, int position, int first = 0, int step = 1) const {
    DigestSum all;
    for (int unit = 0; unit < units; ++unit) {
      const std::byte* data =
          kind == kRows ? static_cast<const std::byte*>(x.data) + item * x.stride * size_of(x.dtype)
          : kind == kPages ? batch.slots.page(pages, slot(item), position / kPageTokens)
                           : batch.slots.unit(state, slot(item), unit);
      for (int i = first; i < x.cols; i += step) {
        const uint32_t bits = bits_at(data, i);
        all.add(unit * x.cols + i, bits, value_of(bits));
      }
    }
    return all;
  }

 private:
  PLAIT_HOST_DEVICE int slot(int item) const {
    return kind == kUnits ? batch.seqs[item].slot : batch.rows[item].slot;
  }

  PLAIT_HOST_DEVICE uint32_t bits_at(const std::byte* data, int index) const {
    const size_t size = size_of(x.dtype);
    return size == 4   ? reinterpret_cast<const uint32_t*>(data)[index]
           : size == 2 ? reinterpret_cast<const uint16_t*>(data)[index]
                       : reinterpret_cast<const uint8_t*>(data)[index];
  }

  // Of a format with a sign and so many bits of each kind, as if it had no NaN and no infinity.
  PLAIT_HOST_DEVICE static float widen(uint32_t bits, int exponent_bits, int mantissa_bits) {
    const uint32_t exponent = bits >> mantissa_bits & ((1U << exponent_bits) - 1);
    const uint32_t one = 1U << mantissa_bits;
    const uint32_t steps = (bits & (one - 1)) + (exponent > 0 ? one : 0);
    const uint32_t scale =
        128 + (exponent > 0 ? exponent : 1) - (1U << (exponent_bits - 1)) - mantissa_bits;
    const float size = static_cast<float>(steps) * std::bit_cast<float>(scale << 23);
    return bits >> (exponent_bits + mantissa_bits) != 0 ? -size : size;
  }

  PLAIT_HOST_DEVICE float value_of(uint32_t bits) const {
    switch (x.dtype) {
      case DType::kBF16:
        return std::bit_cast<float>(bits << 16);
      case DType::kF32:
        return std::bit_cast<float>(bits);
      case DType::kF16:
        return (bits & 0x7c00) == 0x7c00 ? INFINITY : widen(bits, 5, 10);
      case DType::kF8E4M3:
        return (bits & 0x7f) == 0x7f ? INFINITY : widen(bits, 4, 3);
      default:
        return static_cast<float>(static_cast<int32_t>(bits));
    }
  }
};

}  // namespace plait
