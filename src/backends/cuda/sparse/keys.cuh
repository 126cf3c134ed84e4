// One row's Y (ops/sparse_attention.h), brought to shared memory in tiles of 32 vectors: first the
// window's, and then the records'.
//
// Within each 32 columns of a tile, pair 4t + j is stored as pair 4j + t. So lane 4g + t of a
// product has eight neighbouring columns, of the queries and of the results.
#pragma once

#include "backends/cuda/sparse/entries.cuh"
#include "backends/cuda/sparse/window.h"

namespace plait::cuda::sparse {

inline constexpr int kTileKeys = 32;
inline constexpr int kKeyPitch = 2 * kLatentWidth + 16;
inline constexpr int kKeyThreads = 256;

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

  __device__ const EntryFormat& format(const Windows& windows, int tile) const {
    return tile < window_tiles ? windows.args.ring.format : windows.args.records.format;
  }

  // Null for a place that is left empty.
  __device__ const std::byte* entry(const Windows& windows, int row, int key) const {
    const SparseAttentionArgs& args = windows.args;
    const int index = key - window_tiles * kTileKeys;
    const Deal& deal = args.records.deal;
    if (const int position = window.first + key; index < 0)
      return position < window.end && deal.owns(position) ? windows.at(seq, position) : nullptr;
    const int32_t record =
        index < args.selection.cols ? *element_of<int32_t>(args.selection, row, index) : kNoEntry;
    if (record == kNoEntry || !deal.owns(record)) return nullptr;
    return args.records.entry(windows.batch.slots, info.slot, deal.local(record));
  }
};

// Starts to copy a tile's entries as they are.
__device__ __forceinline__ void fetch_tile(std::byte* raw, const std::byte* const* entries,
                                           int entry_bytes) {
  const int key = threadIdx.x / 8;
  const std::byte* from = entries[key];
  for (int at = threadIdx.x % 8 * 16; from != nullptr && at < entry_bytes; at += 128) {
    copy_async(shared_address(raw) + key * kKeyPitch + at, from + at);
  }
  commit_copies();
}

// The pairs of a group of 32 columns.
__device__ __forceinline__ void widen_group(Rounding rounding, const std::byte* entry, int group,
                                            uint32_t (&pairs)[16]) {
  using namespace expand;
  if (rounding == Rounding::kF8) {
    const uint32_t scale = load<uint8_t>(entry + kLatentWidth + group) * (kBoth << 7);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto piece = load<uint4>(entry + 32 * group + 16 * half);
      const uint32_t words[4] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        mx::widen_e4m3(words[i], power_of_two(mx::kE4M3Shortfall), &pairs[8 * half + 2 * i]);
    }
#pragma unroll
    for (uint32_t& pair : pairs) pair = times(pair, scale);
  } else if (rounding == Rounding::kN4) {
    const uint32_t codes =
        __byte_perm(load<uint16_t>(entry + kLatentWidth / 2 + 2 * group), 0, 0x4140);
    const uint32_t scales = times(codes << 4, power_of_two(mx::kE4M3Shortfall));
    const auto piece = load<uint4>(entry + 16 * group);
    const uint32_t words[4] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      mx::widen_e2m1(words[i], power_of_two(mx::kE2M1Shortfall), &pairs[4 * i]);
#pragma unroll
    for (int i = 0; i < 16; ++i) pairs[i] = times(pairs[i], of_row(scales, i / 8));
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto piece = load<uint4>(entry + 64 * group + 16 * i);
      pairs[4 * i] = piece.x, pairs[4 * i + 1] = piece.y, pairs[4 * i + 2] = piece.z,
                pairs[4 * i + 3] = piece.w;
    }
  }
}

// A lane has a key, and a warp two groups. An absent key becomes zeros.
__device__ __forceinline__ void widen_tile(std::byte* tile, const std::byte* raw, Rounding rounding,
                                           bool present) {
#pragma unroll 1
  for (int group = 2 * warp_id(); group < 2 * warp_id() + 2; ++group) {
    uint32_t pairs[16] = {};
    if (present) widen_group(rounding, raw + lane_id() * kKeyPitch, group, pairs);
    auto* to = reinterpret_cast<uint4*>(tile + lane_id() * kKeyPitch + 64 * group);
#pragma unroll
    for (int j = 0; j < 4; ++j) to[j] = {pairs[j], pairs[4 + j], pairs[8 + j], pairs[12 + j]};
  }
}

}  // namespace plait::cuda::sparse
