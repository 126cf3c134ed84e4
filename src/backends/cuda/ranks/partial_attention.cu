// partial_attention, on every GPU.
// Work      A query is one head of one row. A block has 64 queries of a sequence and a warp 16, and
//           all share each tile of 32 of the rank's keys.
// Order     A prompt row takes its tiles in turn, through a running softmax. A generating row is
//           cut into segments by its own length, which a second kernel merges in turn.
// Roofline  The delay of each tile's load, which only other blocks hide.
#include <algorithm>

#include "backends/cuda/attention/head.cuh"
#include "backends/cuda/kernels.h"
#include "backends/cuda/ptx/vectors.cuh"

namespace plait::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kBlockQueries = 64;
constexpr int kTileKeys = 32;
constexpr int kMostSegments = 64;
constexpr int kWaveRows = 64;  // The generating rows whose segments are held at once.
constexpr float kLog2E = std::numbers::log2e_v<float>;
constexpr float kNoPeak = -1e30F;

struct Params {
  PartialAttentionArgs args;
  Batch batch;
  Tensor q;  // Normalised and rotated, without gates.
  int first_row;
  // By the wave's query and segment: unnormalised results, and their peaks and totals.
  float* results;
  float2* masses;

  __device__ int heads() const { return args.whole.shape.heads; }
};

// The rank's entries that a row sees.
struct Sight {
  int first = 0;
  int end = 0;

  __device__ Sight(const Params& p, int row) {
    const RowInfo info = p.batch.rows[row];
    if (info.slot == kPaddingSlot) return;
    first = p.args.deal.count(p.args.whole.mask.first_seen(info.position));
    end = p.args.deal.count(p.args.whole.mask.last_seen(info, p.batch.seqs) + 1);
  }

  __device__ int segment_keys() const {
    return kTileKeys * max(2, ceil_div(end - first, kMostSegments * kTileKeys));
  }
};

__device__ __forceinline__ void store_four(std::byte* vector, int dim, uint32_t low, uint32_t high,
                                           bool fp8, float scale) {
  if (!fp8) {
    *reinterpret_cast<uint2*>(vector + 2 * dim) = {low, high};
    return;
  }
  const float factor = 1 / scale;
  *reinterpret_cast<uint32_t*>(vector + dim) =
      to_e4m3(bf16_low(low) * factor, bf16_high(low) * factor) |
      to_e4m3(bf16_low(high) * factor, bf16_high(high) * factor) << 16;
}

// kDim / 8 lanes for each head of q, and for the key and value.
template <int kDim>
__global__ void __launch_bounds__(kThreads) prepare_kernel(const __grid_constant__ Params p) {
  using Lane = attn::HeadLane<kDim>;
  const auto& [whole, deal, log_masses] = p.args;
  allow_next();
  const int row = blockIdx.x;
  const int heads = p.q.cols / kDim;
  const int item = (blockIdx.y * kThreads + threadIdx.x) / Lane::kLanes;
  const bool is_key = item >= heads;
  const RowInfo info = p.batch.rows[row];
  const Lane lane(whole.rope, threadIdx.x);
  const auto weights = lane.weights(is_key ? whole.k_norm : whole.q_norm);
  const auto rotation = lane.rotation(info.position);
  wait_for_previous();
  const uint16_t* from =
      is_key ? element_of<uint16_t>(whole.k, row)
             : element_of<uint16_t>(whole.q, row, item * (whole.shape.gated ? 2 : 1) * kDim);
  const auto store = [&](std::byte* to, uint4 x, bool fp8, float scale) {
    store_four(to, lane.low(), x.x, x.y, fp8, scale);
    store_four(to, lane.high(), x.z, x.w, fp8, scale);
  };
  const uint4 head = Lane::prepare(lane.load(from), weights, rotation);
  if (!is_key) {
    store(reinterpret_cast<std::byte*>(element_of<uint16_t>(p.q, row, item * kDim)), head, false,
          1);
  } else if (item == heads && info.slot != kPaddingSlot && deal.owns(info.position)) {
    std::byte* entry = p.args.entry(p.batch.slots, info.slot, deal.local(info.position));
    store(entry, head, p.args.fp8(), p.args.scale(0));
    store(entry + p.args.vector_bytes(), lane.load(element_of<uint16_t>(whole.v, row)),
          p.args.fp8(), p.args.scale(1));
  }
}

// In shared memory, an entry is its key and its value in BF16, and some padding.
template <int kDim>
constexpr int kPitch = 4 * kDim + 16;

// Entries from `end` on become zeros.
template <int kDim>
__device__ __forceinline__ void load_tile(const Params& p, int slot, int first, int end,
                                          std::byte* tile) {
  const int key = threadIdx.x / 4;
  const bool present = first + key < end;
  const std::byte* from = present ? p.args.entry(p.batch.slots, slot, first + key) : nullptr;
#pragma unroll 8
  for (int piece = threadIdx.x % 4; piece < kDim / 4; piece += 4) {
    std::byte* to = tile + key * kPitch<kDim> + 16 * piece;
    if (!present) {
      *reinterpret_cast<uint4*>(to) = {};
    } else if (!p.args.fp8()) {
      copy_async(shared_address(to), from + 16 * piece);
    } else {
      const auto widen = [](uint32_t codes) {
        const float2 pair = from_e4m3(codes);
        return pack_bf16(pair.x, pair.y);
      };
      const uint2 codes = *reinterpret_cast<const uint2*>(from + 8 * piece);
      *reinterpret_cast<uint4*>(to) = {widen(codes.x), widen(codes.x >> 16), widen(codes.y),
                                       widen(codes.y >> 16)};
    }
  }
  commit_copies();
  wait_copies<0>();
}

// A warp's running softmaxes. Lane 4g + t has queries g and g + 8.
template <int kDim>
struct Softmaxes {
  uint32_t q[kDim / 16][4];
  float results[kDim / 8][4] = {};
  float peaks[2] = {kNoPeak, kNoPeak};
  float totals[2] = {};

  // Each query sees so many of the tile's keys.
  __device__ __forceinline__ void take(uint32_t tile, const int (&seen)[2], float scale) {
    float scores[4][4] = {};
#pragma unroll
    for (int step = 0; step < kDim / 16; step += 2) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t keys[4];
        load_matrices(
            keys, tile + (8 * i + lane_id() % 8) * kPitch<kDim> + 32 * step + lane_id() / 8 * 16);
        mma_bf16(scores[i], q[step], keys[0], keys[1]);
        mma_bf16(scores[i], q[step + 1], keys[2], keys[3]);
      }
    }
    uint32_t masses[2][4];
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      float own[8];
      float peak = peaks[which];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const bool sees = i / 2 * 8 + lane_id() % 4 * 2 + i % 2 < seen[which];
        own[i] = sees ? scores[i / 2][2 * which + i % 2] * scale : -INFINITY;
        peak = fmaxf(peak, own[i]);
      }
      peak = lane_max<4>(peak);
      const float shrink = exp2f(peaks[which] - peak);
      peaks[which] = peak;
      totals[which] *= shrink;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float even = exp2f(own[2 * i] - peak);
        const float odd = exp2f(own[2 * i + 1] - peak);
        totals[which] += even + odd;
        masses[i / 2][i % 2 * 2 + which] = pack_bf16(even, odd);
      }
#pragma unroll
      for (auto& four : results) four[2 * which] *= shrink, four[2 * which + 1] *= shrink;
    }
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) {
      uint32_t values[4];
      load_matrices_transposed(values, tile + lane_id() * kPitch<kDim> + 2 * kDim + 16 * i);
      mma_bf16(results[i], masses[0], values[0], values[1]);
      mma_bf16(results[i], masses[1], values[2], values[3]);
    }
  }
};

// Writes a query's log mass if asked to, and returns what its results are multiplied by.
__device__ __forceinline__ float settle(const Params& p, int row, int head, float peak, float total,
                                        bool writes) {
  if (writes) *element_of<float>(p.args.log_masses, row, head) = (peak + log2f(total)) / kLog2E;
  return p.args.scale(1) / fmaxf(total, 1);
}

// Along y are the prompts, or the wave's rows, whose segments are along z.
template <int kDim, bool kSegment>
__global__ void __launch_bounds__(kThreads) attend_part_kernel(const __grid_constant__ Params p) {
  __shared__ __align__(16) std::byte tile[kTileKeys * kPitch<kDim>];
  allow_next();
  const SeqInfo seq =
      kSegment ? SeqInfo{.first_row = p.first_row + static_cast<int>(blockIdx.y), .rows = 1}
               : p.batch.seqs[p.batch.shape.generating_seqs + blockIdx.y];
  const int queries = seq.rows * p.heads();
  const int first_query = (gridDim.x - 1 - blockIdx.x) * kBlockQueries;  // The longest first.
  const auto row_of = [&](int query) {
    return seq.first_row + min(query, queries - 1) / p.heads();
  };
  Sight sight(p, row_of(first_query + kBlockQueries - 1));
  if (kSegment) {
    const int keys = sight.segment_keys();
    sight.first += blockIdx.z * keys;
    sight.end = min(sight.end, sight.first + keys);
  }
  wait_for_previous();
  if (first_query >= queries || (kSegment && sight.first >= sight.end)) return;

  const int own = first_query + 16 * warp_id() + lane_id() / 4;
  Softmaxes<kDim> softmaxes;
  int ends[2];
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const int query = min(own + 8 * which, queries - 1);
    ends[which] = kSegment ? sight.end : Sight(p, row_of(query)).end;
    const auto* q = reinterpret_cast<const uint32_t*>(
        element_of<uint16_t>(p.q, row_of(query), query % p.heads() * kDim));
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i)
      softmaxes.q[i / 2][i % 2 * 2 + which] = q[4 * i + lane_id() % 4];
  }
  const int slot = p.batch.rows[seq.first_row].slot;
  const float scale = p.args.whole.scale * kLog2E * p.args.scale(0);
#pragma unroll 1
  for (int first = sight.first; first < sight.end; first += kTileKeys) {
    __syncthreads();
    load_tile<kDim>(p, slot, first, sight.end, tile);
    __syncthreads();
    if (first_query + 16 * warp_id() < queries)
      softmaxes.take(shared_address(tile), {ends[0] - first, ends[1] - first}, scale);
  }

#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const int query = own + 8 * which;
    const float peak = softmaxes.peaks[which];
    const float total = lane_sum<4>(softmaxes.totals[which]);
    if (query >= queries) continue;
    const int col = lane_id() % 4 * 2;
    const int head = query % p.heads();
    const int part = (blockIdx.y * p.heads() + head) * kMostSegments + blockIdx.z;
    if (kSegment && col == 0) p.masses[part] = {peak, total};
    const float factor = kSegment ? 1 : settle(p, row_of(query), head, peak, total, col == 0);
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) {
      const float2 pair{softmaxes.results[i][2 * which], softmaxes.results[i][2 * which + 1]};
      if constexpr (kSegment) {
        *reinterpret_cast<float2*>(p.results + part * kDim + 8 * i + col) = pair;
      } else {
        // Adding zero drops the sign of a zero, which keys that the row does not see could set.
        attn::store_pair(
            element_of<uint16_t>(p.args.whole.out, row_of(query), head * kDim + 8 * i + col),
            pack_bf16(pair.x * factor + 0.0F, pair.y * factor + 0.0F));
      }
    }
  }
}

// A block for each query of the wave, and a thread for each of its columns.
__global__ void merge_part_kernel(const __grid_constant__ Params p) {
  allow_next();
  const int row = p.first_row + blockIdx.y;
  const int head = blockIdx.x;
  const Sight sight(p, row);
  const int segments = ceil_div(sight.end - sight.first, sight.segment_keys());
  const int first = (blockIdx.y * p.heads() + head) * kMostSegments;
  wait_for_previous();
  float peak = kNoPeak;
  for (int i = 0; i < segments; ++i) peak = fmaxf(peak, p.masses[first + i].x);
  float total = 0;
  float sum = 0;
#pragma unroll 8
  for (int part = first; part < first + segments; ++part) {
    const float weight = exp2f(p.masses[part].x - peak);
    total = fmaf(weight, p.masses[part].y, total);
    sum = fmaf(weight, p.results[part * blockDim.x + threadIdx.x], sum);
  }
  *element_of<uint16_t>(p.args.whole.out, row, head * blockDim.x + threadIdx.x) =
      to_bf16(sum * settle(p, row, head, peak, total, threadIdx.x == 0));
}

template <int kDim>
void run(Queue& queue, const PartialAttentionArgs& args) {
  const Batch& batch = *args.whole.batch;
  const int rows = args.whole.k.rows;
  const int heads = args.whole.q.empty() ? 0 : args.whole.shape.heads;
  const int generating = batch.prompts.empty() ? rows : batch.shape.generating_rows;
  const size_t parts = size_t{kMostSegments} * std::min(generating, kWaveRows) * heads;
  auto scope = queue.scratch().scope();
  Params p{args,
           batch,
           scope.take(rows, heads * kDim),
           0,
           scope.take_array<float>(parts * kDim),
           scope.take_array<float2>(parts)};
  const auto launch = [&](auto kernel, dim3 grid, int threads = kThreads) {
    queue.launch(kernel, {.grid = grid, .threads = threads}, p);
  };
  launch(prepare_kernel<kDim>, dim3(rows, ceil_div((heads + 1) * kDim / 8, kThreads)));
  for (; p.first_row < generating; p.first_row += kWaveRows) {
    const int wave = std::min(kWaveRows, generating - p.first_row);
    launch(attend_part_kernel<kDim, true>,
           dim3(ceil_div(heads, kBlockQueries), wave, kMostSegments));
    launch(merge_part_kernel, dim3(heads, wave), kDim);
  }
  int longest = 0;
  for (const SeqInfo& prompt : batch.prompts) longest = std::max(longest, prompt.rows);
  launch(attend_part_kernel<kDim, false>,
         dim3(ceil_div(longest * heads, kBlockQueries), batch.prompts.size()));
}

}  // namespace

void partial_attention(Queue& queue, const PartialAttentionArgs& args) {
  attn::check_supported(args.whole);
  PLAIT_CHECK(args.whole.shape.kv_heads == 1);
  attn::for_head_dim(args.whole.shape.head_dim, run<64>, run<128>, run<256>)(queue, args);
}

}  // namespace plait::cuda
