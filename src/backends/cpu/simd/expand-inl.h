// Weights that the CPU cannot multiply as they are stored. Contracts: kernels.h.
//
// A decoder gives FP32 vectors of weights, for kTileStep inputs at a time. They go to a buffer that
// many rows then read, or straight into the sums of one or two rows.
#if defined(PLAIT_CPU_EXPAND_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef PLAIT_CPU_EXPAND_INL
#undef PLAIT_CPU_EXPAND_INL
#else
#define PLAIT_CPU_EXPAND_INL
#endif

#include "backends/cpu/simd/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::cpu::HWY_NAMESPACE {

// The vectors of outputs that a decoder covers.
inline constexpr int kDecodedVectors = std::min(kPanelWidth / kLanes, 4);

// Vector `v` of some E4M3 codes. Moved into an F16, they keep their subnormals.
HWY_INLINE Vector load_e4m3(const uint8_t* codes, int v) {
  const hn::Repartition<int16_t, Floats> words;
  const hn::Rebind<int8_t, decltype(words)> bytes;
  const auto* from = reinterpret_cast<const int8_t*>(codes) + v / 2 * 2 * kLanes;
  const auto shifted = hn::ShiftLeft<7>(hn::PromoteTo(words, hn::LoadU(bytes, from)));
  const auto halves = hn::BitCast(hn::Repartition<hwy::float16_t, Floats>(),
                                  hn::And(shifted, hn::Set(words, ~0x4000)));
  return v % 2 == 0 ? hn::PromoteLowerTo(kF32, halves) : hn::PromoteUpperTo(kF32, halves);
}

template <typename Byte>
HWY_INLINE hn::Vec<decltype(kI32)> load_bytes(const uint8_t* bytes, int v) {
  const auto* from = reinterpret_cast<const Byte*>(bytes) + v * kLanes;
  return hn::PromoteTo(kI32, hn::LoadU(hn::Rebind<Byte, Floats>(), from));
}

HWY_INLINE hn::Vec<decltype(kU32)> load_nibbles(const uint8_t* step, int v) {
  return hn::BitCast(kU32, hn::LoadU(hn::Repartition<uint8_t, Floats>(), step + v * 4 * kLanes));
}

// table[index % 16], for AVX-512 alone. Its instruction ignores the upper bits, which Highway's own
// way to make indices would refuse.
template <typename Lanes>
HWY_INLINE Vector look_up(const std::array<float, 16>& table, Lanes indices) {
  using Indices = decltype(hn::IndicesFromVec(kF32, indices));
  return hn::TableLookupLanes(load(table.data()), Indices{indices.raw});
}

struct E4M3Decoder {
  static constexpr int kBits = 8;
  static constexpr bool kFitsBF16 = true;

  template <int kInput>
  HWY_INLINE Vector weights(const uint8_t* step, int v) const {
    return load_e4m3(step + kInput * kPanelWidth, v);
  }
};

// Scales are powers of two, and make up for kE4M3Shortfall.
struct E4M3TileDecoder : E4M3Decoder {
  HWY_INLINE void begin_group(const PackedPanel& /*panel*/, const uint8_t* group, int /*n*/) {
    scale = splat(std::bit_cast<float>(uint32_t{*group} << 23) * kE4M3Shortfall);
  }

  template <int kInput>
  HWY_INLINE Vector weights(const uint8_t* step, int v) const {
    return hn::Mul(E4M3Decoder::weights<kInput>(step, v), scale);
  }

  Vector scale;
};
static_assert(kPanelWidth == kScaleTile);

struct Int8Decoder {
  static constexpr int kBits = 8;
  static constexpr bool kFitsBF16 = true;

  template <int kInput>
  HWY_INLINE Vector weights(const uint8_t* step, int v) const {
    return hn::ConvertTo(kF32, load_bytes<int8_t>(step + kInput * kPanelWidth, v));
  }
};

// u · scale − zero · scale, in which nothing rounds.
struct Int4Decoder {
  static constexpr int kBits = 4;
  static constexpr bool kFitsBF16 = false;
  static constexpr std::array<float, 16> kValues{0, 1, 2,  3,  4,  5,  6,  7,
                                                 8, 9, 10, 11, 12, 13, 14, 15};

  HWY_INLINE void begin_group(const PackedPanel& panel, const uint8_t* group, int n) {
#pragma GCC unroll 4
    for (int v = 0; v < kDecodedVectors; ++v) {
      scales[v] = load(reinterpret_cast<const uint16_t*>(group) + n + v * kLanes);
      const Vector zeros =
          panel.zeros ? hn::ConvertTo(kF32, load_bytes<uint8_t>(group + 2 * kPanelWidth + n, v))
                      : splat(kInt4Zero);
      offsets[v] = hn::Neg(hn::Mul(zeros, scales[v]));
    }
  }

  template <int kInput>
  HWY_INLINE Vector weights(const uint8_t* step, int v) const {
    const auto shifted = hn::ShiftRight<4 * kInput>(load_nibbles(step, v));
    if constexpr (kLanes == 16) {
      return hn::MulAdd(look_up(kValues, shifted), scales[v], offsets[v]);
    } else {
      const auto nibbles = hn::BitCast(kI32, hn::And(shifted, hn::Set(kU32, 15)));
      return hn::MulAdd(hn::ConvertTo(kF32, nibbles), scales[v], offsets[v]);
    }
  }

  Vector scales[kDecodedVectors];
  Vector offsets[kDecodedVectors];
};

// An element has two significant bits and a scale at most four, so BF16 holds their product.
struct E2M1Decoder {
  static constexpr int kBits = 4;
  static constexpr bool kFitsBF16 = true;
  static constexpr std::array<float, 16> kValues{0, 0.5,  1,  1.5,  2,  3,  4,  6,
                                                 0, -0.5, -1, -1.5, -2, -3, -4, -6};

  HWY_INLINE void begin_group(const PackedPanel& panel, const uint8_t* group, int n) {
#pragma GCC unroll 4
    for (int v = 0; v < kDecodedVectors; ++v) {
      scales[v] = panel.format == WeightFormat::kNVFP4
                      ? load_e4m3(group + n, v)
                      : hn::BitCast(kF32, hn::ShiftLeft<23>(load_bytes<uint8_t>(group + n, v)));
      if constexpr (kLanes != 16) scales[v] = hn::Mul(scales[v], splat(0x1p-25F));
    }
  }

  template <int kInput>
  HWY_INLINE Vector weights(const uint8_t* step, int v) const {
    const auto lanes = load_nibbles(step, v);
    if constexpr (kLanes == 16) {
      return hn::Mul(look_up(kValues, hn::ShiftRight<4 * kInput>(lanes)), scales[v]);
    } else {
      // Twice the value, looked up in each lane's top byte.
      const hn::Repartition<int8_t, Floats> bytes;
      const auto table =
          hn::Dup128VecFromValues(bytes, 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
      const auto top =
          kInput == 7 ? hn::ShiftRight<4>(lanes) : hn::ShiftLeft<24 - kInput % 7 * 4>(lanes);
      const auto values =
          hn::TableLookupBytes(table, hn::BitCast(bytes, hn::And(top, hn::Set(kU32, 15 << 24))));
      return hn::Mul(hn::ConvertTo(kF32, hn::BitCast(kI32, values)), scales[v]);
    }
  }

  Vector scales[kDecodedVectors];
};

// As BF16 pairs. Ties go away from zero, which takes one addition.
template <bool kFitsBF16>
HWY_INLINE Vector paired(Vector even, Vector odd) {
  const hn::Repartition<uint16_t, Floats> halves;
  const auto half_step = hn::Set(kU32, kFitsBF16 ? 0 : 0x8000);
  const auto low = hn::ShiftRight<16>(hn::Add(hn::BitCast(kU32, even), half_step));
  const auto high = hn::Add(hn::BitCast(kU32, odd), half_step);
  return hn::BitCast(kF32, hn::OddEven(hn::BitCast(halves, high), hn::BitCast(halves, low)));
}

// A sink takes the weights of two inputs, and moves on after each step.
struct ToPanel {
  float* step;  // At the decoder's first output.

  template <bool kFitsBF16>
  HWY_INLINE void take(int input, int v, Vector even, Vector odd) {
    if constexpr (kDotsBF16) {
      store(paired<kFitsBF16>(even, odd), step + input / 2 * kPanelWidth + v * kLanes);
    } else {
      store(even, step + input * kPanelWidth + v * kLanes);
      store(odd, step + (input + 1) * kPanelWidth + v * kLanes);
    }
  }

  HWY_INLINE void advance() { step += kTileStep / (kDotsBF16 ? 2 : 1) * kPanelWidth; }
};

// In the order of add_pair.
template <int kRows>
struct ToSums {
  const TileElement* x;
  Sums<kRows, kDecodedVectors> sums;

  template <bool kFitsBF16>
  HWY_INLINE void take(int input, int v, Vector even, Vector odd) {
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      const TileElement* pair = x + r * kTileStep + input;
      Vector& sum = sums.at[r][v];
      if constexpr (kDotsBF16) {
        sum = dot_pairs(splat_lane(pair), paired<kFitsBF16>(even, odd), sum);
      } else {
        sum = hn::MulAdd(splat(pair[0]), even, hn::MulAdd(splat(pair[1]), odd, sum));
      }
    }
  }

  HWY_INLINE void advance() { x += kRows * kTileStep; }
};

template <int kInput, typename Decoder, typename Sink>
HWY_INLINE void decode_step(const Decoder& decoder, const uint8_t* step, Sink& sink) {
#pragma GCC unroll 4
  for (int v = 0; v < kDecodedVectors; ++v) {
    sink.template take<Decoder::kFitsBF16>(kInput, v, decoder.template weights<kInput>(step, v),
                                           decoder.template weights<kInput + 1>(step, v));
  }
  if constexpr (kInput + 2 < kTileStep) decode_step<kInput + 2>(decoder, step, sink);
}

// Gives `sink` the weights of `depth` inputs from `first` on, for the outputs from `n` on.
template <typename Decoder, typename Sink>
HWY_INLINE void decode(const PackedPanel& panel, int first, int depth, int n, Sink& sink) {
  constexpr bool kNibbles = Decoder::kBits == 4;
  constexpr bool kGrouped = kNibbles || std::is_same_v<Decoder, E4M3TileDecoder>;
  constexpr int kStepBytes = kPanelWidth * Decoder::kBits;
  constexpr int kGroupsAheadBytes = 1024;
  Decoder decoder;
  const uint8_t* step = panel.elements + first / kTileStep * kStepBytes + (kNibbles ? 4 * n : n);
  int group = kGrouped ? first / panel.group_cols : 0;
  for (int k = first; k < first + depth; ++group) {
    int end = first + depth;
    if constexpr (kGrouped) {
      const uint8_t* scales = panel.groups + group * panel.group_bytes;
      prefetch_l2(scales, kGroupsAheadBytes);
      prefetch_l2(scales, kGroupsAheadBytes + 64);
      decoder.begin_group(panel, scales, n);
      end = std::min(end, (group + 1) * panel.group_cols);
    }
    for (; k < end; k += kTileStep, step += kStepBytes) {
#pragma GCC unroll 4
      for (int line = 0; line < kStepBytes; line += 64) prefetch_l2(step, kStreamAheadBytes + line);
      decode_step<0>(decoder, step, sink);
      sink.advance();
    }
  }
}

template <typename Decoder>
void expand_with(const PackedPanel& panel, int first, int depth, void* out) {
  for (int n = 0; n < kPanelWidth; n += kDecodedVectors * kLanes) {
    ToPanel sink{static_cast<float*>(out) + n};
    decode<Decoder>(panel, first, depth, n, sink);
  }
}

#if HWY_TARGET == HWY_AVX3_ZEN4
// Byte permutations look up 64 codes at once, in a third of the instructions that the way through
// FP32 takes. AMX needs that, since there every row pays for an expansion.
struct E4M3Tables {
  constexpr E4M3Tables() {
    for (int code = 0; code < 128; ++code) {
      const int units = code < 8 ? code : (8 + code % 8) << (code / 8 - 1);
      const uint16_t bits = float_to_bf16(static_cast<float>(units) * 0x1p-9F / kE4M3Shortfall);
      low[code] = bits & 0xff;
      high[code] = bits >> 8;
    }
    // Interleaving takes the first 8 of each 16 bytes for the first half of the panel.
    for (int i = 0; i < 64; ++i) {
      const int word = i / 16 * 8 + i % 8;
      order[i] = word % 2 * kPanelWidth + i / 8 % 2 * kHalfPanel + word / 2;
    }
  }

  std::array<uint8_t, 128> low{};
  std::array<uint8_t, 128> high{};
  std::array<uint8_t, 64> order{};
};

template <>
inline void expand_with<E4M3Decoder>(const PackedPanel& panel, int first, int depth, void* out) {
  static constexpr E4M3Tables kTables;
  const hn::Repartition<uint8_t, Floats> bytes;
  const auto order = hn::SetTableIndices(bytes, kTables.order.data());
  const auto low0 = hn::LoadU(bytes, &kTables.low[0]);
  const auto low1 = hn::LoadU(bytes, &kTables.low[64]);
  const auto high0 = hn::LoadU(bytes, &kTables.high[0]);
  const auto high1 = hn::LoadU(bytes, &kTables.high[64]);
  const uint8_t* from = panel.elements + first * kPanelWidth;
  const uint8_t* end = from + depth * kPanelWidth;
  for (auto* to = static_cast<uint8_t*>(out); from < end; from += 64, to += 128) {
    prefetch_l2(from, kStreamAheadBytes);
    const auto codes = hn::TableLookupLanes(hn::LoadU(bytes, from), order);
    const decltype(order) magnitudes{codes.raw};  // The instruction ignores the sign.
    const auto low = hn::TwoTablesLookupLanes(low0, low1, magnitudes);
    const auto high =
        hn::OrAnd(hn::TwoTablesLookupLanes(high0, high1, magnitudes), codes, hn::Set(bytes, 0x80));
    hn::StoreU(hn::InterleaveLower(bytes, low, high), bytes, to);
    hn::StoreU(hn::InterleaveUpper(bytes, low, high), bytes, to + 64);
  }
}
#endif

template <typename Decoder, int kRows>
void packed_product_with(const PackedPanel& panel, int first, int depth, const std::byte* tile,
                         float* sums) {
  for (int n = 0; n < kPanelWidth; n += kDecodedVectors * kLanes) {
    ToSums<kRows> sink{reinterpret_cast<const TileElement*>(tile)};
    sink.sums.begin(sums, false);
    decode<Decoder>(panel, first, depth, n, sink);
    sink.sums.end(sums + n);
  }
}

inline constexpr int kExpandedDepth = kExpandedBytes / (kPanelWidth * sizeof(TileElement));
inline constexpr int kPackedRows = 2;

struct Decoding {
  decltype(&expand_with<Int8Decoder>) expand;
  std::array<decltype(&packed_product_with<Int8Decoder, 1>), kPackedRows> products;
};

template <typename Decoder>
inline constexpr Decoding kDecoding{
    expand_with<Decoder>, {packed_product_with<Decoder, 1>, packed_product_with<Decoder, 2>}};

inline const Decoding& decoding_of(WeightFormat format) {
  if (format == WeightFormat::kInt8Row) return kDecoding<Int8Decoder>;
  if (format == WeightFormat::kInt4) return kDecoding<Int4Decoder>;
  if (format == WeightFormat::kFP8Tile) return kDecoding<E4M3TileDecoder>;
  return bits_of(format) == 4 ? kDecoding<E2M1Decoder> : kDecoding<E4M3Decoder>;
}

inline void expand(const PackedPanel& panel, int first, int depth, void* out) {
  decoding_of(panel.format).expand(panel, first, depth, out);
}

inline void packed_product(const PackedPanel& panel, int first, int depth, const std::byte* tile,
                           int rows, float* sums) {
  decoding_of(panel.format).products[rows - 1](panel, first, depth, tile, sums);
}

}  // namespace plait::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
