// The exact product of a tile and a panel of bytes, in vector registers. Contracts: kernels.h.
#if defined(PLAIT_CPU_INTEGER_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef PLAIT_CPU_INTEGER_INL
#undef PLAIT_CPU_INTEGER_INL
#else
#define PLAIT_CPU_INTEGER_INL
#endif

#include "backends/cpu/simd/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::cpu::HWY_NAMESPACE {

using Integers = hn::Vec<decltype(kI32)>;

// Bytes are widened to 16 bits, since x86's older product of bytes saturates.
struct WideningDot {
  using Input = uint16_t;
  static constexpr const char* kName = "16-bit integer multiply-adds";
  static constexpr hn::Repartition<int16_t, Floats> kWords{};

  static HWY_INLINE Integers load_weights(const int8_t* from) {
    const hn::Rebind<int8_t, decltype(kWords)> bytes;
    return hn::BitCast(kI32, hn::PromoteTo(kWords, hn::LoadU(bytes, from)));
  }

  static HWY_INLINE Integers add(Integers sum, Integers inputs, Integers weights) {
    sum = hn::Add(sum, hn::WidenMulPairwiseAdd(kI32, hn::BitCast(kWords, inputs),
                                               hn::BitCast(kWords, weights)));
#if HWY_ARCH_X86
    asm("" : "+v"(sum.raw));  // Or the compiler regroups the additions, and runs out of registers.
#endif
    return sum;
  }
};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
// In assembly, because some CPUs have VNNI without the rest of a Highway target that includes it.
struct VnniDot {
  using Input = uint8_t;
  static constexpr const char* kName = "VNNI byte dot products";

  static HWY_INLINE Integers load_weights(const int8_t* from) {
    return hn::BitCast(kI32, hn::LoadU(hn::Repartition<int8_t, Floats>(), from));
  }

  static HWY_INLINE Integers add(Integers sum, Integers inputs, Integers weights) {
#if HWY_TARGET == HWY_AVX2
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(inputs.raw), "x"(weights.raw));
#else
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(inputs.raw), "v"(weights.raw));
#endif
    return sum;
  }
};
#endif

template <typename Dot>
inline constexpr int kLaneInputs = 4 / sizeof(typename Dot::Input);

template <typename Dot, int kRows>
void integer_product_of(const TileProduct& args) {
  constexpr int kVectors = vectors_for(kRows);
  constexpr int kInputs = kLaneInputs<Dot>;
  const auto* tile = reinterpret_cast<const typename Dot::Input*>(args.tile);
  const auto* end = tile + args.depth * kRows;
  for (int n = 0; n < kPanelWidth; n += kVectors * kLanes) {
    Integers sums[kRows][kVectors];
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = hn::Zero(kI32);
    const int8_t* panel = static_cast<const int8_t*>(args.panel) + n * kInputs;
    for (const auto* x = tile; x < end; x += kRows * kTileStep) {
#pragma GCC unroll 4
      for (int k = 0; k < kTileStep; k += kInputs, panel += kInputs * kPanelWidth) {
        prefetch_l2(panel, kStreamAheadBytes);
        if constexpr (kVectors * kLanes * kInputs > 64) prefetch_l2(panel, kStreamAheadBytes + 64);
        Integers weights[kVectors];
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v) {
          weights[v] = Dot::load_weights(panel + v * kLanes * kInputs);
        }
#pragma GCC unroll 16
        for (int r = 0; r < kRows; ++r) {
          const Integers inputs = hn::BitCast(kI32, splat_lane(x + r * kTileStep + k));
#pragma GCC unroll 16
          for (int v = 0; v < kVectors; ++v) sums[r][v] = Dot::add(sums[r][v], inputs, weights[v]);
        }
      }
    }
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i) {
      store(hn::BitCast(kF32, sums[i / kVectors][i % kVectors]),
            args.sums + n + Sums<kRows, kVectors>::offset(i));
    }
  }
}

template <typename Dot, int... kIndex>
constexpr auto integer_products_by_rows(std::integer_sequence<int, kIndex...> /*indices*/) {
  return std::array{&integer_product_of<Dot, kIndex + 1>...};
}

// It never resumes.
template <typename Dot>
void integer_product(const TileProduct& args) {
  static constexpr auto kByRows =
      integer_products_by_rows<Dot>(std::make_integer_sequence<int, kTileRows>());
  kByRows[args.rows - 1](args);
}

template <typename Dot>
inline constexpr TileKernel kIntegerKernel{.name = Dot::kName,
                                           .rows = kTileRows,
                                           .step = kTileStep,
                                           .element_bytes = sizeof(typename Dot::Input),
                                           .lane_inputs = kLaneInputs<Dot>,
                                           .cache_bytes = kCacheBytes,
                                           .pack_row = pack_row_as<typename Dot::Input, kTileStep>,
                                           .product = integer_product<Dot>};

}  // namespace plait::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
