// Products on Intel's matrix unit. Contracts: kernels.h.
//
// Work      Four registers hold the sums of 32 rows by 32 outputs. Two hold a step of the tile, and
//           two a step of the panel, whose layout is already the one that the unit reads.
// Order     The unit rounds in a way of its own, so even one row is multiplied on it. Registers
//           always have 16 rows. Those past a short tile's end hold whatever follows in memory, and
//           reach only sums that nobody reads.
#if defined(PLAIT_CPU_AMX_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef PLAIT_CPU_AMX_INL
#undef PLAIT_CPU_AMX_INL
#else
#define PLAIT_CPU_AMX_INL
#endif

#include "backends/cpu/simd/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::cpu::HWY_NAMESPACE {

#if HWY_TARGET == HWY_AVX3_ZEN4

inline constexpr int kAmxRows = 16;
inline constexpr int kAmxRowBytes = 64;
inline constexpr int kAmxPanelStride = 2 * kAmxRowBytes;  // Of sums too.
static_assert(kMaxMatrixRows == 2 * kAmxRows && kTileSlackBytes >= kAmxRows * kAmxRowBytes);

// The instructions are in assembly, since GCC's intrinsics do not say which memory they touch.

HWY_INLINE void configure_amx() {
  struct alignas(64) Config {
    uint8_t palette = 1;
    std::array<uint8_t, 15> reserved{};
    std::array<uint16_t, 16> row_bytes{};
    std::array<uint8_t, 16> rows{};
  };
  thread_local bool configured = false;  // Nothing else in the process uses the unit.
  if (configured) return;
  Config config;
  std::fill_n(config.row_bytes.begin(), 8, kAmxRowBytes);
  std::fill_n(config.rows.begin(), 8, kAmxRows);
  asm volatile("ldtilecfg %0" : : "m"(config));
  configured = true;
}

template <int kTo>
HWY_INLINE void amx_zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTo));
}

template <int kTo>
HWY_INLINE void amx_load(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTo) : "memory");
}

template <int kFrom>
HWY_INLINE void amx_store(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(kFrom) : "memory");
}

template <typename Input, int kSums, int kInputs, int kWeights>
HWY_INLINE void amx_dot() {
  if constexpr (sizeof(Input) == 1) {
    asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(kSums), "i"(kInputs), "i"(kWeights));
  } else {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(kSums), "i"(kInputs), "i"(kWeights));
  }
}

// Register i has the sums of half i / 2 of the rows, and half i % 2 of the outputs.
template <int kSums>
HWY_INLINE float* amx_sums(const TileProduct& args) {
  return args.sums + kSums / 2 * kAmxRows * kPanelWidth + kSums % 2 * kHalfPanel;
}

template <typename Input, int... kSums>
void amx_product_of(const TileProduct args) {
  constexpr bool kTall = sizeof...(kSums) == 4;
  constexpr int kPanelStepBytes = kAmxRows * kAmxPanelStride;
  if (args.resume) {
    (amx_load<kSums>(amx_sums<kSums>(args), kAmxPanelStride), ...);
  } else {
    (amx_zero<kSums>(), ...);
  }
  const std::byte* x = args.tile;
  const auto* panel = static_cast<const std::byte*>(args.panel);
  const std::byte* end = panel + args.depth * kPanelWidth * sizeof(Input);
  for (; panel < end; panel += kPanelStepBytes, x += args.rows * kAmxRowBytes) {
    if (args.cold) {
      open_page_ahead(panel, kPanelStepBytes);
#pragma GCC unroll 32
      for (int line = 0; line < kPanelStepBytes; line += 64) {
        prefetch_l2(panel, kStreamAheadBytes + line);
      }
    }
    amx_load<4>(x, kAmxRowBytes);
    amx_load<6>(panel, kAmxPanelStride);
    amx_dot<Input, 0, 4, 6>();
    amx_load<7>(panel + kAmxRowBytes, kAmxPanelStride);
    amx_dot<Input, 1, 4, 7>();
    if constexpr (kTall) {
      amx_load<5>(x + kAmxRows * kAmxRowBytes, kAmxRowBytes);
      amx_dot<Input, 2, 5, 6>();
      amx_dot<Input, 3, 5, 7>();
    }
  }
  (amx_store<kSums>(amx_sums<kSums>(args), kAmxPanelStride), ...);
}

template <typename Input>
void amx_product(const TileProduct& args) {
  configure_amx();
  if (args.rows > kAmxRows) {
    amx_product_of<Input, 0, 1, 2, 3>(args);
  } else {
    amx_product_of<Input, 0, 1>(args);
  }
}

template <typename Input>
inline constexpr TileKernel kAmxKernel{
    .name = sizeof(Input) == 1 ? "INT8 tile products" : "BF16 tile products",
    .rows = kMaxMatrixRows,
    .step = kAmxRowBytes / sizeof(Input),
    .element_bytes = sizeof(Input),
    .lane_inputs = 4 / sizeof(Input),
    .cache_bytes = 1 << 20,  // Every CPU with the unit has 2 MiB for each core.
    .pack_row = pack_row_as<Input, kAmxRowBytes / sizeof(Input)>,
    .product = amx_product<Input>};

#endif

}  // namespace plait::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
