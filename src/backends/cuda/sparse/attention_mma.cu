// sparse_attention, on every GPU.
// Work      A block has 16 heads of one row. A warp has 64 columns of the queries, the keys and the
//           results, all in registers, and adds up two heads' scores from all warps' parts.
// Order     A prompt row takes its tiles in turn, through a running softmax. A generating row is
//           cut into segments of two tiles, which a second kernel merges in turn.
// Roofline  The instructions that widen and transpose the keys.
#include "backends/cuda/sparse/attention.h"
#include "backends/cuda/sparse/softmax.cuh"

namespace plait::cuda::sparse {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kLaneCols = kLatentWidth / kWarps / 4;
constexpr int kPairs = kLaneCols / 2;
constexpr int kOctets = kTileKeys / 8;
constexpr int kSegmentTiles = 2;
constexpr int kTilesAtOnce = kThreads / kTileKeys;  // Whose entries are looked up together.

struct Params : Attention {
  int segments;
  // By row, head and segment: unnormalised results, and their peaks and totals.
  float* results;
  float2* masses;

  __device__ int64_t part(int row, int head, int segment) const {
    return (int64_t{row} * heads + head) * segments + segment;
  }
  // Of the four results from `col` on. A quad's stores lie side by side.
  __device__ float* four_results(int64_t part, int col) const {
    return results + part * kLatentWidth + col / 64 * 64 + col % 16 * 4 + col % 64 / 16 * 4;
  }
};

struct Shared {
  float4 scores[kWarps][kOctets][kWarpSize + 4];
  uint2 masses[kOctets / 2][kWarpSize][2];
  float2 factors[kMmaHeads / 2];
  const std::byte* entries[kTilesAtOnce * kTileKeys];
};

// Lane 4g + t has the t-th 16 of its warp's columns, of key g in each octet.
using Keys = uint32_t[kOctets][kPairs];

__device__ int own_col() { return kLaneCols * (4 * warp_id() + lane_id() % 4); }
__device__ int head_of(int g, int which) { return blockIdx.y * kMmaHeads + 8 * which + g; }
__device__ bool is_turned() { return warp_id() == kWarps - 1; }

template <Rounding kRounding>
__device__ __forceinline__ void load_keys(const std::byte* const* entries, Keys& keys) {
  KeyPart<kRounding, kLaneCols> parts[kOctets];
#pragma unroll
  for (int i = 0; i < kOctets; ++i)
    parts[i].load(or_zeros(entries[8 * i + lane_id() / 4]), own_col());
#pragma unroll
  for (int i = 0; i < kOctets; ++i) parts[i].widen(keys[i]);
}

// The running softmax of heads w and w + 8, in warp w. Lane i has keys 2i and 2i + 1 of a tile.
struct Softmax {
  float peaks[2] = {kNoPeak, kNoPeak};
  float totals[2] = {};

  __device__ __forceinline__ void weigh(Shared& shared, const std::byte* const* entries,
                                        float scale) {
    const int octet = lane_id() / 4;
    const int owner = 4 * warp_id() + lane_id() % 4;
    float scores[4] = {};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const float4 part = shared.scores[warp][octet][owner];
      scores[0] += part.x, scores[1] += part.y, scores[2] += part.z, scores[3] += part.w;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scores[i] = entries[2 * lane_id() + i % 2] != nullptr ? scores[i] * scale : -INFINITY;
    uint32_t masses[2];
    float shrinks[2];
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const float peak =
          fmaxf(peaks[which], lane_max(fmaxf(scores[2 * which], scores[2 * which + 1])));
      const float even = two_to_the(scores[2 * which] - peak);
      const float odd = two_to_the(scores[2 * which + 1] - peak);
      shrinks[which] = two_to_the(peaks[which] - peak);
      peaks[which] = peak;
      totals[which] = fmaf(totals[which], shrinks[which], even + odd);
      masses[which] = pack_bf16(even, odd);
    }
    shared.masses[octet / 2][owner][octet % 2] = {masses[0], masses[1]};
    if (lane_id() == 0) shared.factors[warp_id()] = {shrinks[0], shrinks[1]};
  }
};

// A warp's columns. Lane 4g + t has heads g and g + 8.
class Share {
 public:
  __device__ __forceinline__ Share(const Params& p, int row) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int head = min(head_of(lane_id() / 4, i / 2), p.heads - 1);
      q_[i / 2][i % 2] =
          piece_of(p.windows.args.q, row, head * kLatentWidth + own_col() + i % 2 * 8);
    }
  }

  __device__ __forceinline__ void turn_queries(const Turn& turn) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float values[8];
      unpack_bf16(q_[i / 2][i % 2], values);
      turn.apply<kLatentWidth>(values, own_col() + i % 2 * 8);
      q_[i / 2][i % 2] = pack_bf16(values);
    }
  }

  __device__ __forceinline__ void score(const Keys& keys, Shared& shared) const {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      float scores[4] = {};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4 low = q_[0][i];
        const uint4 high = q_[1][i];
        const uint32_t* pairs = &keys[octet][4 * i];
        mma_bf16(scores, {low.x, high.x, low.y, high.y}, pairs[0], pairs[1]);
        mma_bf16(scores, {low.z, high.z, low.w, high.w}, pairs[2], pairs[3]);
      }
      store_values(&shared.scores[warp_id()][octet][lane_id()].x, scores);
    }
  }

  // The keys have been transposed.
  __device__ __forceinline__ void add(const Keys& keys, const Shared& shared) {
    multiply(shared.factors[lane_id() / 4]);
#pragma unroll
    for (int step = 0; step < kOctets / 2; ++step) {
      const uint4 masses = *reinterpret_cast<const uint4*>(shared.masses[step][lane_id()]);
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        mma_bf16(results_[pair], {masses.x, masses.y, masses.z, masses.w}, keys[2 * step][pair],
                 keys[2 * step + 1][pair]);
      }
    }
  }

  __device__ __forceinline__ void multiply(float2 factors) {
#pragma unroll
    for (int i = 0; i < 4 * kPairs; ++i)
      results_[i / 4][i % 4] *= i % 4 < 2 ? factors.x : factors.y;
  }

  __device__ __forceinline__ void results(int which, float (&values)[kLaneCols]) const {
#pragma unroll
    for (int i = 0; i < kLaneCols; ++i) values[i] = results_[i / 2][2 * which + i % 2];
  }

 private:
  uint4 q_[2][2];
  float results_[kPairs][4] = {};
};

__device__ __forceinline__ void write_segment(const Params& p, int row, const Share& share,
                                              const Softmax& softmax) {
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const float total = lane_sum(softmax.totals[which]);
    if (const int head = head_of(warp_id(), which); head < p.heads && lane_id() == 0)
      p.masses[p.part(row, head, blockIdx.z)] = {softmax.peaks[which], total};
    const int head = head_of(lane_id() / 4, which);
    if (head >= p.heads) continue;
    float values[kLaneCols];
    share.results(which, values);
#pragma unroll
    for (int i = 0; i < kLaneCols; i += 4) {
      store_values(p.four_results(p.part(row, head, blockIdx.z), own_col()) + 4 * i,
                   {values[i], values[i + 1], values[i + 2], values[i + 3]});
    }
  }
}

__device__ __forceinline__ void write_row(const Params& p, int row, Shared& shared, Share& share,
                                          const Softmax& softmax, const Turn& turn) {
  const SparseAttentionArgs& args = p.windows.args;
  float factors[2];
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const int head = head_of(warp_id(), which);
    const float total = lane_sum(softmax.totals[which]);
    factors[which] =
        share_beside_sink(args, softmax.peaks[which], total, args.sinks[min(head, p.heads - 1)]);
    if (head < p.heads && lane_id() == 0) note_mass(args, row, head, softmax.peaks[which], total);
  }
  __syncthreads();
  if (lane_id() == 0) shared.factors[warp_id()] = {factors[0], factors[1]};
  __syncthreads();
  share.multiply(shared.factors[lane_id() / 4]);
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    float values[kLaneCols];
    share.results(which, values);
    if (is_turned()) turn.apply<kLatentWidth>(values, own_col(), -1);
    const float range = round_bf16(group_range<kMicroGroup>(values));
    const int head = head_of(lane_id() / 4, which);
#pragma unroll
    for (int i = 0; i < kLaneCols; i += 8) {
      const uint4 piece = pack_bf16(reinterpret_cast<const float (&)[8]>(values[i]));
      if (head < p.heads) {
        piece_of(args.out, row, head * kLatentWidth + own_col() + i) =
            round_to_f8(piece, range, args.rounds);
      }
    }
  }
}

template <bool kSegment, bool kPacked, int kBlocks>
__global__ void __launch_bounds__(kThreads, kBlocks)
    attend_kernel(const __grid_constant__ Params p) {
  __shared__ Shared shared;
  const Windows& windows = p.windows;
  const int row = (kSegment ? 0 : p.first_prompt_row) + blockIdx.x;
  allow_next();
  const RowKeys all(windows, row);
  const int begin = kSegment ? blockIdx.z * kSegmentTiles : 0;
  const int end = kSegment ? min(begin + kSegmentTiles, all.tiles) : all.tiles;
  const Turn turn(windows.args.frequencies, all.info.position);
  wait_for_previous();
  if (kSegment && begin >= end) return;

  Share share(p, row);
  Softmax softmax;
#pragma unroll 1
  for (int tile = begin; tile < end; ++tile) {
    if ((tile - begin) % kTilesAtOnce == 0) {
      const int key = tile * kTileKeys + threadIdx.x;
      const int index = key - all.window_tiles * kTileKeys;
      const std::byte* entry = key >= end * kTileKeys ? nullptr
                               : index < 0            ? all.in_window(windows, key)
                                                      : all.chosen(windows, row, index);
      shared.entries[threadIdx.x] = entry;
      if (kSegment && kPacked && entry != nullptr) {
        const int last =
            (index < 0 ? windows.args.ring.format : windows.args.records.format).bytes() - 1;
#pragma unroll
        for (int at = 0; at < 6 * 128; at += 128) prefetch_to_l2(entry + min(at, last));
      }
      if (tile == begin && is_turned()) share.turn_queries(turn);
      __syncthreads();
    }
    const std::byte* const* entries = shared.entries + (tile - begin) % kTilesAtOnce * kTileKeys;
    Keys keys;
    if (!kPacked) {
      load_keys<Rounding::kNone>(entries, keys);
    } else if (tile < all.window_tiles) {
      load_keys<Rounding::kF8>(entries, keys);
    } else {
      load_keys<Rounding::kN4>(entries, keys);
    }
    share.score(keys, shared);
    __syncthreads();
    softmax.weigh(shared, entries, kScoreScale * key_factor(kPacked));
#pragma unroll
    for (int i = 0; i < kOctets * kPairs; ++i)
      keys[i / kPairs][i % kPairs] = transposed(keys[i / kPairs][i % kPairs]);
    __syncthreads();
    share.add(keys, shared);
  }
  if constexpr (kSegment) {
    write_segment(p, row, share, softmax);
  } else {
    write_row(p, row, shared, share, softmax, turn);
  }
}

// A block for each head of each row.
__global__ void __launch_bounds__(kLatentWidth / 8) merge_kernel(const __grid_constant__ Params p) {
  constexpr int kAtOnce = 5;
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
#pragma unroll 1
  for (int first = 0; first < segments; first += kAtOnce) {
    float2 masses[kAtOnce];
    float values[kAtOnce][2][4];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int64_t part = p.part(row, head, min(first + i, segments - 1));
      masses[i] = p.masses[part];
      load_values(p.four_results(part, col), values[i][0]);
      load_values(p.four_results(part, col + 4), values[i][1]);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const bool present = first + i < segments;
      const float higher = fmaxf(peak, masses[i].x);
      const float old = two_to_the(peak - higher);
      const float own = present ? two_to_the(masses[i].x - higher) : 0;
      peak = higher;
      total = fmaf(own, masses[i].y, old * total);
#pragma unroll
      for (int c = 0; c < 8; ++c) sums[c] = fmaf(own, values[i][c / 4][c % 4], old * sums[c]);
    }
  }
  if (col == 0) note_mass(args, row, head, peak, total);
  const float factor = share_beside_sink(args, peak, total, sink);
#pragma unroll
  for (float& sum : sums) sum *= factor;
  turn.apply<kLatentWidth>(sums, col, -1);
  piece_of(args.out, row, head * kLatentWidth + col) = round_piece(sums, args.rounds);
}

// Two blocks fit a multiprocessor only if they spill registers, which delays a lone one.
template <bool kSegment>
void launch(Queue& queue, const Params& params, int rows) {
  const dim3 grid(rows, ceil_div(params.heads, kMmaHeads), params.segments);
  auto kernel = params.windows.args.ring.format.packed() ? attend_kernel<kSegment, true, 2>
                                                         : attend_kernel<kSegment, false, 2>;
  if constexpr (kSegment) {
    if (params.windows.args.ring.format.packed() &&
        grid.x * grid.y * grid.z <= static_cast<unsigned>(queue.sm_count()))
      kernel = attend_kernel<true, true, 1>;
  }
  queue.launch(kernel, {.grid = grid, .threads = kThreads}, params);
}

}  // namespace

void attend_generating(Queue& queue, const Attention& attention) {
  const auto& [args, batch, fresh] = attention.windows;
  const int rows = attention.first_prompt_row;
  const int window = args.ring.window + (args.whole_block ? batch.shape.depth + 1 : 0);
  const int segments = ceil_div(
      ceil_div(window, kTileKeys) + ceil_div(args.selection.cols, kTileKeys), kSegmentTiles);
  const size_t parts = size_t{1} * rows * attention.heads * segments;
  auto scope = queue.scratch().scope();
  const Params params{attention, segments, scope.take_array<float>(parts * kLatentWidth),
                      scope.take_array<float2>(parts)};
  launch<true>(queue, params, rows);
  queue.launch(merge_kernel, {.grid = dim3(rows, attention.heads), .threads = kLatentWidth / 8},
               params);
}

void attend_prompts_mma(Queue& queue, const Attention& attention) {
  launch<false>(queue, {attention, 1}, attention.windows.args.q.rows - attention.first_prompt_row);
}

}  // namespace plait::cuda::sparse
