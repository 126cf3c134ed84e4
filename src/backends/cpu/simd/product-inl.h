// The product of a tile and a panel, with what goes before and after. Contracts: kernels.h.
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

#if HWY_NATIVE_DOT_BF16
using TileElement = uint16_t;
#else
using TileElement = float;
#endif

inline void pack_row(const uint16_t* x, int depth, std::byte* tile, int rows, int row) {
  TileElement* to = reinterpret_cast<TileElement*>(tile) + row * kTileStep;
  for (int k = 0; k < depth; k += kTileStep, to += rows * kTileStep) {
#if HWY_NATIVE_DOT_BF16
    std::memcpy(to, x + k, kTileStep * sizeof(uint16_t));
#else
    const hn::CappedTag<float, kTileStep> step;
    const hn::Rebind<hwy::bfloat16_t, decltype(step)> narrow_step;
    const auto* from = reinterpret_cast<const hwy::bfloat16_t*>(x + k);
    for (size_t i = 0; i < kTileStep; i += hn::Lanes(step)) {
      hn::StoreU(hn::PromoteTo(step, hn::LoadU(narrow_step, from + i)), step, to + i);
    }
#endif
  }
}

// Adds two inputs of each row to its sums. Loops are unrolled so that the sums stay in registers.
template <int kRows, int kVectors>
HWY_INLINE void add_pair(const TileElement* x, const uint16_t* pairs,
                         Vector (&sums)[kRows][kVectors]) {
#if HWY_NATIVE_DOT_BF16
  const hn::Repartition<hwy::bfloat16_t, Floats> halves;
  Vector unused = splat(0);
#pragma GCC unroll 16
  for (int r = 0; r < kRows; ++r) {
    uint32_t inputs = 0;
    std::memcpy(&inputs, x + r * kTileStep, sizeof(inputs));
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = hn::ReorderWidenMulAccumulate(
          kF32, hn::BitCast(halves, hn::Set(kU32, inputs)),
          hn::BitCast(halves, load_pairs(pairs + v * 2 * kLanes)), sums[r][v], unused);
    }
  }
#else
#pragma GCC unroll 2
  for (int k = 1; k >= 0; --k) {  // The odd input first, as in x86's BF16 dot product.
    Vector weights[kVectors];
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      const Vector both = load_pairs(pairs + v * 2 * kLanes);
      weights[v] = k == 1 ? odds(both) : evens(both);
    }
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) {
      const Vector input = splat(x[r * kTileStep + k]);
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::MulAdd(input, weights[v], sums[r][v]);
    }
  }
#endif
}

template <int kRows>
void product_of(const TileElement* tile, const uint16_t* panel, int width, int depth, float* out) {
  // With few rows there are registers to cross the whole panel, and so to read it in order.
  constexpr int kVectors = std::min(kPanelWidth / kLanes, kRows == 1 ? 8 : kRows == 2 ? 4 : 2);
  for (int n = 0; n < kPanelWidth; n += kVectors * kLanes) {
    Vector sums[kRows][kVectors];
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = splat(0);
    const uint16_t* pairs = panel + 2 * n;
    for (const TileElement* x = tile; x < tile + depth * kRows; x += kRows * kTileStep) {
#pragma GCC unroll 1
      for (int k = 0; k < kTileStep; k += 2, pairs += 2 * width) {
        prefetch_l2(pairs, kStreamAheadBytes);
        if constexpr (kVectors * kLanes > kHalfPanel) prefetch_l2(pairs, kStreamAheadBytes + 64);
        if constexpr (kRows == kTileRows) {  // Only full tiles are many enough to outgrow L2.
          constexpr int kPairBytes = 2 * kRows * sizeof(TileElement);
          prefetch_l2(x + k * kRows, kStreamAheadBytes);
          if constexpr (kPairBytes > 64) prefetch_l2(x + k * kRows, kStreamAheadBytes + 64);
        }
        add_pair(x + k, pairs, sums);
      }
    }
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i) {
      store(sums[i / kVectors][i % kVectors],
            out + i / kVectors * kPanelWidth + n + i % kVectors * kLanes);
    }
  }
}

template <int... kIndex>
constexpr auto products_by_rows(std::integer_sequence<int, kIndex...> /*indices*/) {
  return std::array{&product_of<kIndex + 1>...};
}

inline void product(const std::byte* tile, int rows, const uint16_t* panel, int width, int depth,
                    float* sums) {
  static constexpr auto kProducts = products_by_rows(std::make_integer_sequence<int, kTileRows>());
  kProducts[rows - 1](reinterpret_cast<const TileElement*>(tile), panel, width, depth, sums);
}

// Widened weights are this much too small, which spares them a special case for zero.
inline constexpr float kE4M3Shortfall = 0x1p112F;

inline void widen_e4m3(const uint8_t* weights, int count, uint16_t* out) {
  const hn::Repartition<int16_t, Floats> words;
  const hn::Repartition<uint8_t, Floats> bytes;
  const hn::Rebind<int8_t, decltype(words)> codes;
  // Adding entry min(code, 8) to a code keeps zero, normalises a subnormal, and rebiases the rest.
  const auto offsets =
      hn::Dup128VecFromValues(bytes, 0, 47, 54, 57, 60, 61, 62, 63, 64, 0, 0, 0, 0, 0, 0, 0);
  for (int i = 0; i < count; i += 2 * kLanes) {
    prefetch_l2(weights + i, kStreamAheadBytes);
    const auto code =
        hn::PromoteTo(words, hn::LoadU(codes, reinterpret_cast<const int8_t*>(weights + i)));
    const auto magnitude = hn::And(code, hn::Set(words, 0x7f));
    const auto offset = hn::TableLookupBytes(offsets, hn::Min(magnitude, hn::Set(words, 8)));
    hn::StoreU(hn::OrAnd(hn::ShiftLeft<4>(hn::Add(magnitude, offset)), code, hn::SignBit(words)),
               words, reinterpret_cast<int16_t*>(out + i));
  }
}

inline float quantize(const uint16_t* x, int count, uint16_t* out) {
  Vector range = splat(kMinActivationRange);
  for (int i = 0; i < count; i += kLanes) range = hn::Max(range, hn::Abs(load(x, i, count)));
  const float scale = hn::ReduceMax(kF32, range) / kE4M3Max;
  const Vector inverse = splat(1 / scale);
  for (int i = 0; i < count; i += kLanes) {
    const Vector value = hn::Mul(load(x, i, count), inverse);
    // Adding 2²⁰ times its power of two leaves a value three bits of mantissa. None can round up
    // past kE4M3Max.
    const Vector power = hn::Max(hn::And(value, splat(kInfinity)), splat(0x1p-6F));
    const Vector large = hn::CopySignToAbs(hn::Mul(power, splat(0x1p20F)), value);
    store(hn::Mul(hn::Sub(hn::Add(value, large), large), splat(kE4M3Shortfall)), out, i, count);
  }
  return scale;
}

inline void add_scaled(const float* sums, int rows, const float* row_scales,
                       const float* half_scales, float* totals) {
  for (int half = 0; half < 2 * rows; ++half) {
    const Vector scale = splat(row_scales[half / 2] * half_scales[half % 2]);
    for (int i = half * kHalfPanel; i < (half + 1) * kHalfPanel; i += kLanes) {
      store(hn::MulAdd(scale, load(sums + i), load(totals + i)), totals + i);
    }
  }
}

inline void store_sums(const float* sums, const float* bias, bool accumulate, const Tensor& out,
                       int first, int count) {
  for (int r = 0; r < out.rows; ++r, sums += kPanelWidth) {
    for (int i = 0; i < count; i += kLanes) {
      Vector value = load(sums + i);
      if (bias != nullptr) value = hn::Add(value, load(bias + first, i, count));
      if (out.dtype == DType::kF32) {
        store(value, out.row<float>(r) + first, i, count);
      } else {
        uint16_t* row = out.row<uint16_t>(r) + first;
        store(accumulate ? hn::Add(load(row, i, count), value) : value, row, i, count);
      }
    }
  }
}

inline void store_gated(const float* sums, const Tensor& out, int first, int count) {
  for (int r = 0; r < out.rows; ++r, sums += kPanelWidth) {
    for (int i = 0; i < count; i += kLanes) {
      store(hn::Mul(silu(load(sums + i)), load(sums + kHalfPanel + i)),
            out.row<uint16_t>(r) + first, i, count);
    }
  }
}

}  // namespace plait::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
