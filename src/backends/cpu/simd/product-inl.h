// The product of a tile and a panel in floating point, in vector registers. Contracts: kernels.h.
#if defined(PLAIT_CPU_PRODUCT_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef PLAIT_CPU_PRODUCT_INL
#undef PLAIT_CPU_PRODUCT_INL
#else
#define PLAIT_CPU_PRODUCT_INL
#endif

#include "backends/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::cpu::HWY_NAMESPACE {

// Two vectors of sums for each row leave four registers for the operands.
inline constexpr int kTileRows = HWY_REGISTERS >= 32 ? kMaxTileRows : kMaxTileRows / 2;
inline constexpr int kCacheBytes = 256 << 10;

inline constexpr bool kDotsBF16 = HWY_NATIVE_DOT_BF16;
using TileElement = std::conditional_t<kDotsBF16, uint16_t, float>;

// A kernel's pack_row. Floats are widened from BF16, and bytes narrowed from integers.
template <typename Element, int kStep>
void pack_row_as(const uint16_t* x, int depth, std::byte* tile, int rows, int row) {
  const hn::CappedTag<Element, 8> to_tag;
  for (unsigned k = 0; k < round_up<unsigned>(depth, kStep); k += hn::MaxLanes(to_tag)) {
    Element* to = reinterpret_cast<Element*>(tile) + (k / kStep * rows + row) * kStep + k % kStep;
    if (kStep > 8 && k >= static_cast<unsigned>(depth)) {
      hn::StoreU(hn::Zero(to_tag), to_tag, to);
    } else if constexpr (std::is_same_v<Element, float>) {
      const hn::Rebind<hwy::bfloat16_t, decltype(to_tag)> from_tag;
      const auto from = hn::LoadU(from_tag, reinterpret_cast<const hwy::bfloat16_t*>(x + k));
      hn::StoreU(hn::PromoteTo(to_tag, from), to_tag, to);
    } else if constexpr (std::is_same_v<Element, uint8_t>) {
      const hn::Rebind<uint16_t, decltype(to_tag)> from_tag;
      hn::StoreU(hn::TruncateTo(to_tag, hn::LoadU(from_tag, x + k)), to_tag, to);
    } else {
      hn::StoreU(hn::LoadU(to_tag, x + k), to_tag, to);
    }
  }
}

// With few rows there are registers to cross the whole panel, and so to read it in order.
constexpr int vectors_for(int rows) {
  return std::min(kPanelWidth / kLanes, rows == 1 ? 8 : rows == 2 ? 4 : 2);
}

// Loops over these are unrolled, so that they stay in registers.
template <int kRows, int kVectors>
struct Sums {
  Vector at[kRows][kVectors];

  HWY_INLINE void begin(const float* earlier, bool resume) {
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i) {
      at[i / kVectors][i % kVectors] = resume ? load(earlier + offset(i)) : splat(0);
    }
  }

  HWY_INLINE void end(float* out) const {
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i)
      store(at[i / kVectors][i % kVectors], out + offset(i));
  }

  static constexpr int offset(int i) { return i / kVectors * kPanelWidth + i % kVectors * kLanes; }
};

// The four bytes at `from`, in every lane.
HWY_INLINE Vector splat_lane(const void* from) {
  uint32_t lane = 0;
  std::memcpy(&lane, from, sizeof(lane));
  return hn::BitCast(kF32, hn::Set(kU32, lane));
}

// sum + Σ inputs · weights, over the two BF16 of each lane.
HWY_INLINE Vector dot_pairs(Vector inputs, Vector weights, Vector sum) {
  const hn::Repartition<hwy::bfloat16_t, Floats> halves;
  Vector unused = splat(0);
  return hn::ReorderWidenMulAccumulate(kF32, hn::BitCast(halves, inputs),
                                       hn::BitCast(halves, weights), sum, unused);
}

// Adds two inputs of each row. The weights are BF16 pairs, or two whole rows of FP32.
template <typename Input, typename Weight, int kRows, int kVectors>
HWY_INLINE void add_pair(const Input* x, const Weight* pair, Sums<kRows, kVectors>& sums) {
  if constexpr (kDotsBF16) {
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i) {
      Vector& sum = sums.at[i / kVectors][i % kVectors];
      sum = dot_pairs(splat_lane(x + i / kVectors * kTileStep),
                      load_pairs(pair + i % kVectors * 2 * kLanes), sum);
    }
  } else {
#pragma GCC unroll 2
    for (int k = 1; k >= 0; --k) {  // The odd input first, as in x86's BF16 dot product.
      Vector weights[kVectors];
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (std::is_same_v<Weight, float>) {
          weights[v] = load(pair + k * kPanelWidth + v * kLanes);
        } else {
          const Vector both = load_pairs(pair + v * 2 * kLanes);
          weights[v] = k == 1 ? odds(both) : evens(both);
        }
      }
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) {
        const Vector input = splat(x[r * kTileStep + k]);
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v) {
          sums.at[r][v] = hn::MulAdd(input, weights[v], sums.at[r][v]);
        }
      }
    }
  }
}

template <typename Weight, int kRows>
void product_of(const TileProduct& args, int width) {
  constexpr int kVectors = vectors_for(kRows);
  constexpr bool kPairs = std::is_same_v<Weight, uint16_t>;
  const auto* tile = reinterpret_cast<const TileElement*>(args.tile);
  const TileElement* end = tile + args.depth * kRows;
  for (int n = 0; n < kPanelWidth; n += kVectors * kLanes) {
    Sums<kRows, kVectors> sums;
    sums.begin(args.sums + n, args.resume);
    const Weight* pair = static_cast<const Weight*>(args.panel) + (kPairs ? 2 * n : n);
    for (const TileElement* x = tile; x < end; x += kRows * kTileStep) {
#pragma GCC unroll 1
      for (int k = 0; k < kTileStep; k += 2, pair += 2 * width) {
        if constexpr (kPairs) {  // Floats have just been expanded.
          prefetch_l2(pair, kStreamAheadBytes);
          if constexpr (kVectors * kLanes > kHalfPanel) prefetch_l2(pair, kStreamAheadBytes + 64);
        }
        if constexpr (kRows == kTileRows) {  // Only full tiles are many enough to outgrow L2.
          constexpr int kPairBytes = 2 * kRows * sizeof(TileElement);
          prefetch_l2(x + k * kRows, kStreamAheadBytes);
          if constexpr (kPairBytes > 64) prefetch_l2(x + k * kRows, kStreamAheadBytes + 64);
        }
        add_pair(x + k, pair, sums);
      }
    }
    sums.end(args.sums + n);
  }
}

template <typename Weight, int... kIndex>
constexpr auto products_by_rows(std::integer_sequence<int, kIndex...> /*indices*/) {
  return std::array{&product_of<Weight, kIndex + 1>...};
}

template <typename Weight>
inline constexpr auto kProducts =
    products_by_rows<Weight>(std::make_integer_sequence<int, kTileRows>());

template <typename Weight>
void whole_product(const TileProduct& args) {
  kProducts<Weight>[args.rows - 1](args, kPanelWidth);
}

inline void product(const std::byte* tile, int rows, const uint16_t* panel, int width, int depth,
                    float* sums) {
  kProducts<uint16_t>[rows - 1]({tile, rows, panel, depth, sums}, width);
}

inline constexpr TileKernel kVectorKernel{
    .name = kDotsBF16 ? "BF16 dot products" : "FP32 multiply-adds",
    .rows = kTileRows,
    .step = kTileStep,
    .element_bytes = sizeof(TileElement),
    .lane_inputs = 2,
    .cache_bytes = kCacheBytes,
    .pack_row = pack_row_as<TileElement, kTileStep>,
    .product = whole_product<uint16_t>};

}  // namespace plait::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
