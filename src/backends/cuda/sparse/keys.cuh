// One row's Y (ops/sparse_attention.h), in tiles of 64 keys: first the window's, and then the
// records'.
#pragma once

#include <type_traits>

#include "backends/cuda/sparse/entries.cuh"
#include "backends/cuda/sparse/window.h"

namespace plait::cuda::sparse {

inline constexpr int kTileKeys = 64;

// Packed keys are widened too small by 2 to this power, so that one BF16 factor will do. It
// saturates only for keys beyond 2³¹, which no norm gives.
inline constexpr int kKeyShortfall = 16;

// What makes up for that.
PLAIT_HOST_DEVICE constexpr float key_factor(bool packed) {
  return packed ? 1 << kKeyShortfall : 1;
}

struct RowKeys {
  RowInfo info;
  SeqInfo seq;
  PositionRange window;
  int window_tiles;
  int tiles;

  __device__ RowKeys(const Windows& windows, int row)
      : info(windows.batch.rows[row]),
        seq(windows.batch.seqs[info.seq]),
        window(windows.args.window_of(info, seq)),
        window_tiles(ceil_div(window.end - window.first, kTileKeys)),
        tiles(window_tiles +
              ceil_div(min(windows.args.records.visible(info), windows.args.selection.cols),
                       kTileKeys)) {}

  // Each gives null for a place that is left empty.
  __device__ const std::byte* in_window(const Windows& windows, int index) const {
    const int position = window.first + index;
    return position < window.end && windows.args.records.deal.owns(position)
               ? windows.at(seq, position)
               : nullptr;
  }
  // Only for a row with tiles of records. It has no branch, so that several calls' loads overlap.
  __device__ const std::byte* chosen(const Windows& windows, int row, int index) const {
    const SparseAttentionArgs& args = windows.args;
    const Deal& deal = args.records.deal;
    const int32_t record =
        *element_of<int32_t>(args.selection, row, min(index, args.selection.cols - 1));
    const bool present = index < args.selection.cols && record != kNoEntry && deal.owns(record);
    const std::byte* entry =
        args.records.entry(windows.batch.slots, info.slot, present ? deal.local(record) : 0);
    return present ? entry : nullptr;
  }
};

// What is read in place of an absent key.
__device__ inline const std::byte* or_zeros(const std::byte* entry) {
  static uint4 zeros[2 * kLatentWidth / sizeof(uint4)];
  return entry != nullptr ? entry : reinterpret_cast<const std::byte*>(zeros);
}

// 16 or 32 neighbouring columns of a key, as they are stored.
template <Rounding kRounding, int kCols>
class KeyPart {
 public:
  __device__ __forceinline__ void load(const std::byte* entry, uint32_t col) {
    using Codes = std::conditional_t<kWords == 2, uint2, uint4>;
    using Scales = std::conditional_t<kCols / kGroup == 2, uint16_t, uint8_t>;
    const auto* from = reinterpret_cast<const Codes*>(entry + col / kWordCols * 4);
    const auto* scales = entry + kLatentWidth / kWordCols * 4 + col / kGroup;
#pragma unroll
    for (int i = 0; i < sizeof(words_) / sizeof(Codes); ++i)
      reinterpret_cast<Codes*>(words_)[i] = __ldcg(from + i);
    if constexpr (kRounding != Rounding::kNone)
      scales_ = __ldcg(reinterpret_cast<const Scales*>(scales));
  }

  __device__ __forceinline__ void widen(uint32_t (&pairs)[kCols / 2]) const {
    using namespace expand;
    if constexpr (kRounding == Rounding::kF8) {
      const uint32_t scale = min(scales_ + mx::kE4M3Shortfall - kKeyShortfall, 254) * (kBoth << 7);
#pragma unroll
      for (int i = 0; i < kWords; ++i) mx::widen_e4m3(words_[i], scale, &pairs[2 * i]);
    } else if constexpr (kRounding == Rounding::kN4) {
      const uint32_t scales =
          times(times(__byte_perm(scales_, 0, 0x4140) << 4, power_of_two(mx::kE4M3Shortfall)),
                power_of_two(mx::kE2M1Shortfall - kKeyShortfall));
#pragma unroll
      for (int i = 0; i < kWords; ++i)
        mx::widen_e2m1(words_[i], of_row(scales, i / 2), &pairs[4 * i]);
    } else {
#pragma unroll
      for (int i = 0; i < kWords; ++i) pairs[i] = words_[i];
    }
  }

 private:
  static constexpr int kGroup = EntryFormat{kLatentWidth, kRounding}.group();
  static constexpr int kWordCols =
      4 * kLatentWidth / EntryFormat{kLatentWidth, kRounding}.code_bytes();
  static constexpr int kWords = kCols / kWordCols;

  alignas(kWords == 2 ? 8 : 16) uint32_t words_[kWords];
  uint32_t scales_;
};

}  // namespace plait::cuda::sparse
