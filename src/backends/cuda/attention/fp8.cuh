// How keys and values lie in a page of an FP8 cache, and how they get in and out of it.
//
// A tile is groups of eight tokens. A group has each token's first 16 bytes, then each one's next
// 16, and so on, which is what ldmatrix reads at once. A word holds two pairs of dimensions, the
// first in bytes 0 and 2, so that it widens the same way whether ldmatrix has transposed it or not.
//
// Word t of a key's piece j is dimensions 16j + 4t on. Word t of a value's piece j is word t of
// pieces 2j and 2j + 1 of the BF16 tile (page.cuh), so that outputs fall to the same lanes.
#pragma once

#include <cuda_fp8.h>

#include <type_traits>

#include "backends/cuda/attention/head.cuh"

namespace plait::cuda::attn {

template <int kDim>
struct Fp8Tile {
  static constexpr int kPieces = kDim / kPieceBytes;  // In a row.
  static constexpr int kGroupBytes = 8 * kDim;
  static constexpr int kBytes = kPageTokens * kDim;

  __device__ static int offset(int row, int piece) {
    return row / 8 * kGroupBytes + (piece * 8 + row % 8) * kPieceBytes;
  }

  __device__ static int row_of(int n) { return n / (8 * kPieces) * 8 + n % 8; }

  __device__ static std::byte* keys(const Params& p, int slot, int index, int kv_head) {
    return p.slots.page(p.cache, slot, index) + kv_head * 2 * kBytes;
  }
};

// One word from two BF16 pairs, each times `factor`.
__device__ __forceinline__ uint32_t narrow_pairs(uint32_t first, uint32_t second, float factor) {
  const auto two = [factor](float low, float high) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({low * factor, high * factor}, __NV_SATFINITE, __NV_E4M3);
  };
  return two(bf16_low(first), bf16_low(second)) | two(bf16_high(first), bf16_high(second)) << 16;
}

// Widened values are 2¹²⁰ times too small, which spares zeros and subnormals a special case.
inline constexpr int kShortfall = 120;

// Pair 0 or 1 of a word in BF16, exactly but for the shortfall. It is always finite.
__device__ __forceinline__ uint32_t widen_short(uint32_t word, int which) {
  uint32_t extended;  // Each byte, with its sign.
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "r"(0xa280 + 0x1111 * which));
  return extended << 4 & 0x87f087f0U;
}

// In both halves of a BF16 pair.
__host__ __device__ constexpr uint32_t power_of_two(int exponent) {
  return (127 + exponent) * 0x00800080U;
}

__device__ __forceinline__ uint32_t times_power(uint32_t pair, int exponent) {
  constexpr uint32_t kMinusZero = 0x80008000;
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(power_of_two(exponent)), "r"(kMinusZero));
  return pair;
}

__device__ __forceinline__ uint32_t widen_pair(uint32_t word, int which) {
  return times_power(widen_short(word, which), kShortfall);
}

// Writes one token's key or value to a tile of either kind, by kDim / 8 lanes with eight dimensions
// each: `encode` them, and `store` the result.
template <int kDim, bool kFp8>
struct CacheFormat {
  using Layout = std::conditional_t<kFp8, Fp8Tile<kDim>, Tile<kDim>>;

  __device__ static uint4 gather_value(const uint16_t* head, int lane) {
    const auto word = [&](int i) {
      const int dim =
          kFp8 ? value_dim(lane / 2 * 2 + i % 2, lane % 2 * 2 + i / 2) : value_dim(lane, i);
      return *reinterpret_cast<const uint32_t*>(head + dim);
    };
    return {word(0), word(1), word(2), word(3)};
  }

  __device__ static auto encode(uint4 bf16, [[maybe_unused]] float scale) {
    if constexpr (kFp8) {
      const float factor = __frcp_rn(scale);
      return uint2{narrow_pairs(bf16.x, bf16.y, factor), narrow_pairs(bf16.z, bf16.w, factor)};
    } else {
      return bf16;
    }
  }

  template <typename Encoded>
  __device__ static void store_key(std::byte* tile, int token, const HeadLane<kDim>& lane,
                                   Encoded key) {
    if constexpr (kFp8) {
      const auto at = [&](int dim) {
        return reinterpret_cast<uint32_t*>(tile + Layout::offset(token, dim / 16) + dim % 16);
      };
      *at(lane.low()) = key.x;
      *at(lane.high()) = key.y;
    } else {
      lane.store(tile, token, key);
    }
  }

  template <typename Encoded>
  __device__ static void store_value(std::byte* tile, int token, int lane, Encoded value) {
    const int offset =
        kFp8 ? Layout::offset(token, lane / 2) + lane % 2 * 8 : Layout::offset(token, lane);
    *reinterpret_cast<Encoded*>(tile + offset) = value;
  }

  // Where eight queries lie, in BF16. With FP8 their rows are padded, because the addresses of a
  // swizzle would take registers that are not there.
  static constexpr int kQueryBytes = Tile<kDim>::kGroupBytes + 8 * kPieceBytes;
  __device__ static int query_offset(int row, int piece) {
    return kFp8 ? row * (kQueryBytes / 8) + piece * kPieceBytes : Tile<kDim>::offset(row, piece);
  }

  // Queries make up this much of the keys' shortfall. All of it could overflow them.
  static constexpr int kQueryGain = 96;

  // With FP8, ldmatrix then gives an operand whose rows 0 to 7 meet a key's even piece, and whose
  // rows 8 to 15 meet the next piece.
  __device__ static void store_query(std::byte* tile, int row, const HeadLane<kDim>& lane,
                                     uint4 query) {
    if constexpr (kFp8) {
      const auto at = [&](int dim, int pair) {
        return reinterpret_cast<uint32_t*>(
            tile + query_offset(row, dim / 32 * 4 + dim / 16 % 2 + 2 * pair) + dim % 16);
      };
      *at(lane.low(), 0) = times_power(query.x, kQueryGain);
      *at(lane.low(), 1) = times_power(query.y, kQueryGain);
      *at(lane.high(), 0) = times_power(query.z, kQueryGain);
      *at(lane.high(), 1) = times_power(query.w, kQueryGain);
    } else {
      lane.store(tile, row, query);
    }
  }
};

// Calls body(head_dim, fp8) with each as a std::integral_constant.
template <typename Body>
void with_format(const Params& p, const Body& body) {
  const auto with_dim = [&](auto dim) {
    return p.fp8 ? body(dim, std::true_type{}) : body(dim, std::false_type{});
  };
  if (p.head_dim == 64) return with_dim(std::integral_constant<int, 64>{});
  if (p.head_dim == 128) return with_dim(std::integral_constant<int, 128>{});
  return with_dim(std::integral_constant<int, 256>{});
}

}  // namespace plait::cuda::attn
