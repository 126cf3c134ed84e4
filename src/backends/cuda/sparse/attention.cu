// sparse_attention, on every GPU.
// Work      A block has 64 heads of one row, which share its keys. A warp has 16 heads and half of
//           the columns, and two such warps add their scores through shared memory.
// Order     A prompt row takes its tiles in turn, through a running softmax. A generating row is
//           cut into segments of two tiles, which a second kernel merges in turn.
// Roofline  Shared memory: every warp reads its half of each tile twice.
#include "backends/cuda/kernels.h"
#include "backends/cuda/sparse/keys.cuh"

namespace plait::cuda {
namespace {

using namespace sparse;

constexpr int kBlockHeads = 64;
constexpr int kHalfGroups = kLatentWidth / 2 / kMicroGroup;
constexpr int kSegmentTiles = 2;
constexpr int kTilesAtOnce = 32;  // Whose entries are looked up together.
constexpr float kLog2E = 1.4426950408889634F;
constexpr float kScoreScale = kLog2E / 22.627416997969522F;  // √kLatentWidth
constexpr float kNoPeak = -1e30F;

struct Params {
  Windows windows;
  int first_row;
  int heads;
  int segments;
  // By row, head and segment: unnormalised results, and their peaks and totals.
  float* results;
  float2* masses;

  __device__ int64_t part(int row, int head, int segment) const {
    return (int64_t{row} * heads + head) * segments + segment;
  }
};

struct Shared {
  std::byte tile[kTileKeys * kKeyPitch];
  std::byte raw[kTileKeys * kKeyPitch];
  float4 scores[kKeyThreads / kWarpSize][4][kWarpSize];
  const std::byte* entries[kTilesAtOnce * kTileKeys];
};

// What divides a head's results, whose weights are 2^(score − peak) and add up to `total`.
__device__ __forceinline__ float share_beside_sink(float peak, float total, float sink) {
  return total > 0 ? 1 / (total + exp2f(sink * kLog2E - peak)) : 0;
}

__device__ __forceinline__ void note_mass(const SparseAttentionArgs& args, int row, int head,
                                          float peak, float total) {
  if (args.log_masses.cols == 0) return;
  const float sink = args.sinks[head] * kLog2E;
  const float top = fmaxf(peak, sink);
  *element_of<float>(args.log_masses, row, head) =
      (top + log2f(total * exp2f(peak - top) + exp2f(sink - top))) / kLog2E;
}

// By all lanes of a warp.
__device__ __forceinline__ uint4 finish_piece(float (&values)[8], float factor, const Turn& turn,
                                              int col, bool turned, bool rounds) {
#pragma unroll
  for (float& value : values) value *= factor;
  if (turned) turn.apply<kLatentWidth>(values, col, -1);
  return round_piece(values, rounds);
}

// A warp's share. Lane 4g + t has heads g and g + 8, and columns 8t to 8t + 7 of each group.
class Share {
 public:
  __device__ __forceinline__ Share(const Params& p, int row, const Turn& turn) {
#pragma unroll
    for (int i = 0; i < 2 * kHalfGroups; ++i) {
      q_[i / 2][i % 2] = head(i % 2) < p.heads ? piece_of(p.windows.args.q, row,
                                                          head(i % 2) * kLatentWidth + col(i / 2))
                                               : uint4{};
    }
#pragma unroll
    for (int i = 2 * kHalfGroups - 4; i < 2 * kHalfGroups; ++i) {
      float values[8];
      unpack_bf16(q_[i / 2][i % 2], values);
      turn.apply<kLatentWidth>(values, col(i / 2));
      q_[i / 2][i % 2] = pack_bf16(values);
    }
  }

  // `present` has a bit for each key.
  __device__ __forceinline__ void take(Shared& shared, uint32_t present) {
    const uint32_t tile = shared_address(shared.tile) + half() * kLatentWidth;
    float scores[4][4] = {};
#pragma unroll
    for (int group = 0; group < kHalfGroups; ++group) {
      const auto& [low, high] = q_[group];
      const uint32_t first[4] = {low.x, high.x, low.y, high.y};
      const uint32_t second[4] = {low.z, high.z, low.w, high.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t keys[4];
        load_matrices(keys,
                      tile + (8 * i + lane_id() % 8) * kKeyPitch + 64 * group + lane_id() / 8 * 16);
        mma_bf16(scores[i], first, keys[0], keys[1]);
        mma_bf16(scores[i], second, keys[2], keys[3]);
      }
    }
    add_other_half(shared, present, scores);
    uint32_t masses[2][4];
    weigh(scores, masses);
#pragma unroll
    for (int i = 0; i < 4 * kHalfGroups; ++i) {
      uint32_t values[4];
      load_matrices_transposed(values, tile + lane_id() * kKeyPitch + 16 * i);
      mma_bf16(results_[i], masses[0], values[0], values[1]);
      mma_bf16(results_[i], masses[1], values[2], values[3]);
    }
  }

  template <bool kSegment>
  __device__ __forceinline__ void write(const Params& p, int row, const Turn& turn) const {
    const SparseAttentionArgs& args = p.windows.args;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const bool present = head(which) < p.heads;
      const float total = lane_sum<4>(totals_[which]);
      const int64_t part = p.part(row, head(which), blockIdx.z);
      if (kSegment && present && col(0) == 0) p.masses[part] = {peaks_[which], total};
      if (!kSegment && present && col(0) == 0)
        note_mass(args, row, head(which), peaks_[which], total);
      const float factor = kSegment || !present
                               ? 0
                               : share_beside_sink(peaks_[which], total, args.sinks[head(which)]);
#pragma unroll
      for (int group = 0; group < kHalfGroups; ++group) {
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = results_[4 * group + i / 2][2 * which + i % 2];
        if constexpr (kSegment) {
          if (present) store_values(p.results + part * kLatentWidth + col(group), values);
        } else {
          const uint4 piece =
              finish_piece(values, factor, turn, col(group), group >= kHalfGroups - 2, args.rounds);
          if (present) piece_of(args.out, row, head(which) * kLatentWidth + col(group)) = piece;
        }
      }
    }
  }

 private:
  __device__ static int half() { return warp_id() % 2; }
  __device__ static int head(int which) {
    return blockIdx.y * kBlockHeads + warp_id() / 2 * 16 + 8 * which + lane_id() / 4;
  }
  __device__ static int col(int group) {
    return (half() * kHalfGroups + group) * kMicroGroup + lane_id() % 4 * 8;
  }

  __device__ __forceinline__ static void add_other_half(Shared& shared, uint32_t present,
                                                        float (&scores)[4][4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) store_values(&shared.scores[warp_id()][i][lane_id()].x, scores[i]);
    sync_threads(1 + warp_id() / 2, 2 * kWarpSize);
    present >>= lane_id() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float other[4];
      load_values(&shared.scores[warp_id() ^ 1][i][lane_id()].x, other);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        scores[i][j] = (present >> (8 * i + j % 2) & 1) != 0
                           ? (scores[i][j] + other[j]) * kScoreScale
                           : -INFINITY;
      }
    }
  }

  __device__ __forceinline__ void weigh(const float (&scores)[4][4], uint32_t (&masses)[2][4]) {
    float shrinks[2];
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      float peak = peaks_[which];
#pragma unroll
      for (const auto& four : scores)
        peak = fmaxf(peak, fmaxf(four[2 * which], four[2 * which + 1]));
      peak = lane_max<4>(peak);
      shrinks[which] = exp2f(peaks_[which] - peak);
      peaks_[which] = peak;
      totals_[which] *= shrinks[which];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float even = exp2f(scores[i][2 * which] - peak);
        const float odd = exp2f(scores[i][2 * which + 1] - peak);
        totals_[which] += even + odd;
        masses[i / 2][i % 2 * 2 + which] = pack_bf16(even, odd);
      }
    }
    if (__all_sync(kAllLanes, shrinks[0] == 1 && shrinks[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < 16 * kHalfGroups; ++i) results_[i / 4][i % 4] *= shrinks[i % 4 / 2];
  }

  uint4 q_[kHalfGroups][2];
  float results_[4 * kHalfGroups][4] = {};
  float peaks_[2] = {kNoPeak, kNoPeak};
  float totals_[2] = {};
};

template <bool kSegment>
__global__ void __launch_bounds__(kKeyThreads, 1) attend_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) std::byte memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Windows& windows = p.windows;
  const int row = p.first_row + blockIdx.x;
  allow_next();
  const RowKeys keys(windows, row);
  const int begin = kSegment ? blockIdx.z * kSegmentTiles : 0;
  const int end = kSegment ? min(begin + kSegmentTiles, keys.tiles) : keys.tiles;
  const Turn turn(windows.args.frequencies, keys.info.position);
  wait_for_previous();
  if (kSegment && begin >= end) return;

  const auto look_up = [&](int tile) {
    for (int key = threadIdx.x; key < min(kTilesAtOnce, end - tile) * kTileKeys;
         key += kKeyThreads) {
      shared.entries[key] = keys.entry(windows, row, tile * kTileKeys + key);
    }
    __syncthreads();
  };
  const auto entries_of = [&](int tile) {
    return shared.entries + (tile - begin) % kTilesAtOnce * kTileKeys;
  };
  const auto fetch = [&](int tile) {
    if (tile >= end) return;
    if ((tile - begin) % kTilesAtOnce == 0) look_up(tile);
    fetch_tile(shared.raw, entries_of(tile), keys.format(windows, tile).bytes());
  };
  fetch(begin);
  Share share(p, row, turn);
#pragma unroll 1
  for (int tile = begin; tile < end; ++tile) {
    wait_copies<0>();
    __syncthreads();
    const bool present = entries_of(tile)[lane_id()] != nullptr;
    widen_tile(shared.tile, shared.raw, keys.format(windows, tile).rounding, present);
    __syncthreads();
    fetch(tile + 1);
    share.take(shared, __ballot_sync(kAllLanes, present));
  }
  share.write<kSegment>(p, row, turn);
}

// A block for each head of each row.
__global__ void __launch_bounds__(kLatentWidth / 8) merge_kernel(const __grid_constant__ Params p) {
  constexpr int kAtOnce = 10;
  const SparseAttentionArgs& args = p.windows.args;
  const int row = blockIdx.x;
  const int head = blockIdx.y;
  const int col = 8 * threadIdx.x;
  allow_next();
  const RowKeys keys(p.windows, row);
  const int segments = ceil_div(keys.tiles, kSegmentTiles);
  const Turn turn(args.frequencies, keys.info.position);
  const float sink = args.sinks[head];
  wait_for_previous();
  float peak = kNoPeak;
  float total = 0;
  float sums[8] = {};
  for (int first = 0; first < segments; first += kAtOnce) {
    float2 masses[kAtOnce];
    float values[kAtOnce][8];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int64_t part = p.part(row, head, min(first + i, segments - 1));
      masses[i] = p.masses[part];
      load_values(p.results + part * kLatentWidth + col, values[i]);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i >= segments) break;
      const float higher = fmaxf(peak, masses[i].x);
      const float old = exp2f(peak - higher);
      const float own = exp2f(masses[i].x - higher);
      peak = higher;
      total = fmaf(own, masses[i].y, old * total);
#pragma unroll
      for (int c = 0; c < 8; ++c) sums[c] = fmaf(own, values[i][c], old * sums[c]);
    }
  }
  if (col == 0) note_mass(args, row, head, peak, total);
  piece_of(args.out, row, head * kLatentWidth + col) =
      finish_piece(sums, share_beside_sink(peak, total, sink), turn, col, true, args.rounds);
}

void attend(Queue& queue, const Windows& windows) {
  const SparseAttentionArgs& args = windows.args;
  const Batch& batch = windows.batch;
  const int heads = args.q.cols / kLatentWidth;
  const int generating = batch.prompts.empty() ? args.q.rows : batch.shape.generating_rows;
  const int window = args.ring.window + (args.whole_block ? batch.shape.depth + 1 : 0);
  const int segments = ceil_div(
      ceil_div(window, kTileKeys) + ceil_div(args.selection.cols, kTileKeys), kSegmentTiles);
  const size_t parts = size_t{1} * generating * heads * segments;
  auto scope = queue.scratch().scope();
  Params params{windows,
                0,
                heads,
                segments,
                scope.take_array<float>(parts * kLatentWidth),
                scope.take_array<float2>(parts)};
  Launch launch{.grid = dim3(generating, ceil_div(heads, kBlockHeads), segments),
                .threads = kKeyThreads,
                .shared_bytes = sizeof(Shared)};
  queue.launch(attend_kernel<true>, launch, params);
  queue.launch(merge_kernel, {.grid = dim3(generating, heads), .threads = kLatentWidth / 8},
               params);
  params.first_row = generating;
  launch.grid = dim3(args.q.rows - generating, launch.grid.y);
  queue.launch(attend_kernel<false>, launch, params);
}

}  // namespace

void sparse_attention(Queue& queue, const SparseAttentionArgs& args) {
  auto scope = queue.scratch().scope();
  const Windows windows{
      args, *args.batch,
      scope.take_array<std::byte>(size_t{1} * args.kv.rows * args.ring.format.bytes())};
  make_entries(queue, windows);
  if (!args.q.empty()) attend(queue, windows);
  keep_entries(queue, windows);
}

}  // namespace plait::cuda
