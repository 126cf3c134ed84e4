// sparse_attention for prompt rows, on Hopper.
// Work      Persistent blocks, with 64 heads of one row at a time. One warpgroup gathers and widens
//           tiles of keys. Two others have half of the results' columns each, and the first of them
//           also finds the weights for both.
// Order     A row takes its tiles in turn, through a running softmax.
// Roofline  The BF16 tensor cores, which wait for the softmax and for the end of a row.
#include <algorithm>

#include "backends/cuda/attention/wgmma.cuh"
#include "backends/cuda/sparse/attention.h"
#include "backends/cuda/sparse/softmax.cuh"

namespace plait::cuda::sparse {
namespace {

using Tile = attn::Tile<kLatentWidth>;

constexpr int kBlockHeads = 64;
constexpr int kStages = 2;
constexpr int kThreads = 3 * kWarpgroupSize;
constexpr int kGroupWarps = kWarpgroupSize / kWarpSize;
constexpr int kWarpKeys = kTileKeys / kGroupWarps;
constexpr int kTilesAtOnce = 8;  // Whose records are looked up together.
constexpr int kSteps = kTileKeys / 16;
constexpr int kSwizzleBytes = 1024;
static_assert(kTileKeys == kPageTokens && kBlockHeads == kPageTokens);

struct alignas(16) TileFacts {
  uint16_t present[kGroupWarps];  // A bit for each key.
  int position;
  bool last;
};

// What a thread of the first half hands to its twin in the second.
struct alignas(16) Weights {
  uint32_t masses[kSteps][4];
  float2 shrinks;  // Of the results so far, for the thread's two heads.
  float2 factors;  // Of the whole results, after the last tile.
};

struct Shared {
  std::byte queries[Tile::kBytes];
  std::byte keys[kStages][Tile::kBytes];
  uint4 weights[kStages][sizeof(Weights) / sizeof(uint4)][kWarpgroupSize];
  const std::byte* entries[kGroupWarps][kTilesAtOnce * kWarpKeys];
  TileFacts facts[kStages];
  uint64_t full[kStages];
  uint64_t weighed[kStages];
  uint64_t empty[kStages];
};

#if PLAIT_HOPPER

// It runs on through all of a block's rows.
using Cursor = StageCursor<kStages>;

__device__ int group_thread() { return threadIdx.x % kWarpgroupSize; }
__device__ int group_warp() { return group_thread() / kWarpSize; }
__device__ int own_head(int which) {
  return blockIdx.y * kBlockHeads + 16 * group_warp() + 8 * which + lane_id() / 4;
}

// Lane 8q + k has keys k and k + 8 of its warp's, and every fourth group of columns from q on.
class Filler {
 public:
  // The shuffle keeps the assembler from finding these anew at each use.
  __device__ Filler()
      : col_(__shfl_sync(kAllLanes, lane_id() / 8 * kMicroGroup, lane_id())),
        place_(__shfl_sync(
            kAllLanes, Tile::offset(kWarpKeys * group_warp() + lane_id() % 8, lane_id() / 8 * 4),
            lane_id())) {}

  template <Rounding kRounding>
  __device__ __forceinline__ void fill(Shared& shared, Cursor cursor,
                                       const std::byte* const (&entries)[2]) const {
    const auto place = [&](int i, int piece) {
      return shared.keys[cursor.stage] + (place_ ^ 16 * piece) + i / 4 * Tile::kGroupBytes +
             i % 4 * 2 * attn::kSlabBytes;
    };
    const auto col = [&](int i) { return col_ + i % 4 * 4 * kMicroGroup; };
    if constexpr (kRounding == Rounding::kNone) {
      cursor.wait_until_free(shared.empty);
#pragma unroll
      for (int i = 0; i < 32; ++i)
        copy_async(shared_address(place(i / 4, i % 4)),
                   entries[i / 16] + 2 * col(i / 4) + i % 4 * 16);
      commit_copies();
      wait_copies<0>();
    } else {
      KeyPart<kRounding, kMicroGroup> parts[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) parts[i].load(entries[i / 4], col(i));
      cursor.wait_until_free(shared.empty);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        uint32_t pairs[kMicroGroup / 2];
        parts[i].widen(pairs);
#pragma unroll
        for (int piece = 0; piece < 4; ++piece) {
          const uint32_t* four = &pairs[4 * piece];
          *reinterpret_cast<uint4*>(place(i, piece)) = {four[0], four[1], four[2], four[3]};
        }
      }
    }
  }

 private:
  uint32_t col_;
  uint32_t place_;
};

// A warp finds its own keys of several tiles, which begin with key `first` of the records.
__device__ __forceinline__ void look_up(const Windows& windows, const RowKeys& all, int row,
                                        int first, const std::byte** entries) {
  constexpr int kEach = kTilesAtOnce * kWarpKeys / kWarpSize;
  const int own =
      lane_id() / kWarpKeys * kTileKeys + kWarpKeys * group_warp() + lane_id() % kWarpKeys;
  const std::byte* found[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    found[i] = all.chosen(windows, row, first + 2 * i * kTileKeys + own);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kEach; ++i) entries[kWarpSize * i + lane_id()] = found[i];
  __syncwarp();
}

__device__ __forceinline__ void produce(const Attention& p, Shared& shared) {
  const Windows& windows = p.windows;
  const std::byte** looked_up = shared.entries[group_warp()];
  const Filler filler;
  Cursor cursor;
  for (int row = p.first_prompt_row + blockIdx.x; row < windows.args.q.rows; row += gridDim.x) {
    const RowKeys all(windows, row);
    const int tiles = max(all.tiles, 1);
    // The others are still ending the row before, so there is time for this now.
    if (all.tiles > all.window_tiles) look_up(windows, all, row, 0, looked_up);
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, cursor.advance()) {
      const int index = tile - all.window_tiles;
      const bool in_window = index < 0 || all.tiles == 0;
      if (index > 0 && index % kTilesAtOnce == 0)
        look_up(windows, all, row, index * kTileKeys, looked_up);
      const int key = lane_id() % kWarpKeys;
      const std::byte* own =
          in_window ? all.in_window(windows, tile * kTileKeys + kWarpKeys * group_warp() + key)
                    : looked_up[index % kTilesAtOnce * kWarpKeys + key];
      const uint32_t present = __ballot_sync(kAllLanes, own != nullptr);
      const auto of_lane = [address = reinterpret_cast<uint64_t>(or_zeros(own))](int lane) {
        return reinterpret_cast<const std::byte*>(__shfl_sync(kAllLanes, address, lane));
      };
      const std::byte* const entries[2] = {of_lane(key % 8), of_lane(key % 8 + 8)};
      if (!windows.args.ring.format.packed()) {
        filler.fill<Rounding::kNone>(shared, cursor, entries);
      } else if (in_window) {
        filler.fill<Rounding::kF8>(shared, cursor, entries);
      } else {
        filler.fill<Rounding::kN4>(shared, cursor, entries);
      }
      TileFacts& facts = shared.facts[cursor.stage];
      if (lane_id() == 0) facts.present[group_warp()] = static_cast<uint16_t>(present);
      if (group_thread() == 0) facts.position = all.info.position, facts.last = tile + 1 == tiles;
      fence_async_proxy();
      cursor.arrive(shared.full);
    }
  }
}

// Thread 8h + k of the first half has piece k of each slab, for every 16th head from h on.
struct Queries {
  static constexpr int kSlabs = kLatentWidth / 64;

  __device__ static std::byte* place(Shared& shared, int i, int slab) {
    return shared.queries + 2 * i * Tile::kGroupBytes + slab * attn::kSlabBytes +
           Tile::offset(group_thread() / 8, group_thread() % 8);
  }

  __device__ __forceinline__ static void fetch(const Attention& p, Shared& shared, int row) {
#pragma unroll
    for (int i = 0; i < kBlockHeads / 16; ++i) {
      const int head = min(blockIdx.y * kBlockHeads + 16 * i + group_thread() / 8, p.heads - 1);
      const uint4* from =
          &piece_of(p.windows.args.q, row, head * kLatentWidth) + group_thread() % 8;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        copy_async(shared_address(place(shared, i, slab)), from + 8 * slab);
    }
    commit_copies();
  }

  __device__ __forceinline__ static void finish(Shared& shared, const Turn& turn) {
    wait_copies<0>();
#pragma unroll
    for (int i = 0; i < kBlockHeads / 16; ++i) {
      auto& piece = *reinterpret_cast<uint4*>(place(shared, i, kSlabs - 1));
      float values[8];
      unpack_bf16(piece, values);
      turn.apply<kLatentWidth>(values, kLatentWidth - 64 + group_thread() % 8 * 8);
      piece = pack_bf16(values);
    }
    fence_async_proxy();
    sync_threads(1, kWarpgroupSize);
  }
};

// Of a thread's two heads. A peak may lag behind, so that the results are seldom rescaled.
struct Softmax {
  static constexpr float kMostLag = 8;

  float peaks[2] = {kNoPeak, kNoPeak};
  float totals[2] = {};

  __device__ __forceinline__ void weigh(float (&scores)[kTileKeys / 2], uint64_t present,
                                        float scale, Weights& weights) {
    if (present != UINT64_MAX) {
      present >>= lane_id() % 4 * 2;
#pragma unroll
      for (int i = 0; i < kTileKeys / 2; ++i) {
        if ((present >> (i / 4 * 8 + i % 2) & 1) == 0) scores[i] = -INFINITY;
      }
    }
    float shrinks[2];
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      float top = -INFINITY;
#pragma unroll
      for (int i = 2 * which; i < kTileKeys / 2; i += 4)
        top = fmaxf(top, fmaxf(scores[i], scores[i + 1]));
      top = lane_max<4>(top) * scale;
      const float peak = top > peaks[which] + kMostLag ? top : peaks[which];
      shrinks[which] = two_to_the(peaks[which] - peak);
      peaks[which] = peak;
      totals[which] *= shrinks[which];
#pragma unroll
      for (int i = 0; i < kTileKeys / 8; ++i) {
        const float even = two_to_the(fmaf(scores[4 * i + 2 * which], scale, -peak));
        const float odd = two_to_the(fmaf(scores[4 * i + 2 * which + 1], scale, -peak));
        totals[which] += even + odd;
        weights.masses[i / 2][i % 2 * 2 + which] = pack_bf16(even, odd);
      }
    }
    weights.shrinks = {shrinks[0], shrinks[1]};
  }

  __device__ __forceinline__ float finish(const Attention& p, int row, int which,
                                          float sink) const {
    const float total = lane_sum<4>(totals[which]);
    if (own_head(which) < p.heads && lane_id() % 4 == 0)
      note_mass(p.windows.args, row, own_head(which), peaks[which], total);
    return share_beside_sink(p.windows.args, peaks[which], total, sink);
  }
};

// Lane t of each quad gets word t of all four.
__device__ __forceinline__ uint4 transpose_in_quad(uint4 words) {
  const auto trade = [](uint32_t& low, uint32_t& high, int distance) {
    const bool upper = (lane_id() & distance) != 0;
    const uint32_t got = __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
    low = upper ? got : low;
    high = upper ? high : got;
  };
  trade(words.x, words.y, 1);
  trade(words.z, words.w, 1);
  trade(words.x, words.z, 2);
  trade(words.y, words.w, 2);
  return words;
}

// A branch here would keep the assembler from overlapping the work on several pieces.
__device__ __forceinline__ void store_if(bool wanted, uint4* to, uint4 piece) {
  asm volatile(
      "{.reg .pred wanted; setp.ne.b32 wanted, %0, 0; @wanted st.global.v4.b32 [%1], "
      "{%2,%3,%4,%5};}" ::"r"(int{wanted}),
      "l"(to), "r"(piece.x), "r"(piece.y), "r"(piece.z), "r"(piece.w));
}

template <int kHalf>
class Results {
 public:
  __device__ __forceinline__ void start(Weights& weights, const std::byte* keys) {
    if (!__all_sync(kAllLanes, weights.shrinks.x == 1 && weights.shrinks.y == 1)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        sums_[i] *= i % 4 < 2 ? weights.shrinks.x : weights.shrinks.y;
    }
    const uint64_t values =
        attn::tile_operand<kLatentWidth>(shared_address(keys) + kHalf * Tile::kGroupBytes / 2);
    pin_registers(sums_);
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i)
      asm volatile("" : "+r"(weights.masses[i / 4][i % 4])::"memory");
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      attn::wgmma_outputs(sums_, weights.masses[step],
                          attn::advance(values, 2 * step * Tile::kGroupBytes));
    }
    wgmma_commit();
  }

  __device__ __forceinline__ void wait() {
    wgmma_wait<0>();
    pin_registers(sums_);
  }

  __device__ __forceinline__ void write(const Attention& p, int row, int position,
                                        float2 factors) const {
    const SparseAttentionArgs& args = p.windows.args;
    const Turn turn(args.frequencies, position);
    uint4* out = &piece_of(args.out, row, own_head(0) * kLatentWidth + lane_id() % 4 * 8);
#pragma unroll
    for (int i = 0; i < kCount / 8; ++i) {
      const int which = i % 2;
      const int col = kHalf * kLatentWidth / 2 + i / 2 * kMicroGroup;
      float values[8];
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const float* own = &sums_[i / 2 * 16 + 4 * pair + 2 * which];
        const float factor = which == 0 ? factors.x : factors.y;
        float two[2] = {own[0] * factor, own[1] * factor};
        if (col >= kLatentWidth - 2 * kTurnedPairs)
          turn.apply<kLatentWidth>(two, col + 8 * pair + lane_id() % 4 * 2, -1);
        values[2 * pair] = two[0], values[2 * pair + 1] = two[1];
      }
      const uint4 piece = transpose_in_quad(round_to_f8(
          pack_bf16(values), round_bf16(group_range<kMicroGroup>(values)), args.rounds));
      store_if(own_head(which) < p.heads, out + (8 * which * kLatentWidth + col) / 8, piece);
    }
  }

 private:
  static constexpr int kCount = kLatentWidth / 4;

  float sums_[kCount] = {};
};

__device__ __forceinline__ void find_scores(const Shared& shared, int stage,
                                            float (&scores)[kTileKeys / 2]) {
  const uint64_t queries = attn::tile_operand<kLatentWidth>(shared_address(shared.queries));
  const uint64_t keys = attn::tile_operand<kLatentWidth>(shared_address(shared.keys[stage]));
  pin_registers(scores);
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < kLatentWidth / 16; ++step) {
    const int offset = step / 4 * attn::kSlabBytes + step % 4 * 2 * attn::kPieceBytes;
    attn::wgmma_scores(scores, attn::advance(queries, offset), attn::advance(keys, offset),
                       step > 0);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin_registers(scores);
}

__device__ __forceinline__ void lead(const Attention& p, Shared& shared) {
  const SparseAttentionArgs& args = p.windows.args;
  const float scale = kScoreScale * key_factor(args.ring.format.packed());
  const float sinks[2] = {args.sinks[min(own_head(0), p.heads - 1)],
                          args.sinks[min(own_head(1), p.heads - 1)]};
  Cursor cursor;
  Queries::fetch(p, shared, p.first_prompt_row + blockIdx.x);
  for (int row = p.first_prompt_row + blockIdx.x; row < args.q.rows; row += gridDim.x) {
    cursor.wait(shared.full);
    Queries::finish(shared, Turn(args.frequencies, shared.facts[cursor.stage].position));
    Softmax softmax;
    Results<0> results;
    Weights weights{};
#pragma unroll 1
    for (bool last = false; !last; cursor.advance()) {
      const int stage = cursor.stage;
      cursor.wait(shared.full);
      const uint64_t present = *reinterpret_cast<const uint64_t*>(shared.facts[stage].present);
      last = shared.facts[stage].last;
      float scores[kTileKeys / 2] = {};
      find_scores(shared, stage, scores);
      softmax.weigh(scores, present, scale, weights);
      if (last)
        weights.factors = {softmax.finish(p, row, 0, sinks[0]),
                           softmax.finish(p, row, 1, sinks[1])};
#pragma unroll
      for (int i = 0; i < sizeof(Weights) / sizeof(uint4); ++i)
        shared.weights[stage][i][group_thread()] = reinterpret_cast<const uint4*>(&weights)[i];
      cursor.arrive(shared.weighed);
      if (last && row + gridDim.x < args.q.rows) {
        sync_threads(1, kWarpgroupSize);
        Queries::fetch(p, shared, row + gridDim.x);
      }
      results.start(weights, shared.keys[stage]);
      results.wait();
      cursor.arrive(shared.empty);
    }
    results.write(p, row, 0, weights.factors);
  }
}

__device__ __forceinline__ void follow(const Attention& p, Shared& shared) {
  Cursor cursor;
  for (int row = p.first_prompt_row + blockIdx.x; row < p.windows.args.q.rows; row += gridDim.x) {
    Results<1> results;
    Weights weights;
    int position = 0;
#pragma unroll 1
    for (bool last = false; !last; cursor.advance()) {
      const int stage = cursor.stage;
      cursor.wait(shared.full);
      last = shared.facts[stage].last;
      position = shared.facts[stage].position;
      cursor.wait(shared.weighed);
#pragma unroll
      for (int i = 0; i < sizeof(Weights) / sizeof(uint4); ++i)
        reinterpret_cast<uint4*>(&weights)[i] = shared.weights[stage][i][group_thread()];
      results.start(weights, shared.keys[stage]);
      results.wait();
      cursor.arrive(shared.empty);
    }
    results.write(p, row, position, weights.factors);
  }
}

#endif

__global__ void __launch_bounds__(kThreads, 1)
    attend_wgmma_kernel(const __grid_constant__ Attention p) {
#if PLAIT_HOPPER
  extern __shared__ std::byte memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory + -shared_address(memory) % kSwizzleBytes);
  if (threadIdx.x < kStages) {
    barrier_init(shared_address(&shared.full[threadIdx.x]), kWarpgroupSize);
    barrier_init(shared_address(&shared.weighed[threadIdx.x]), kWarpgroupSize);
    barrier_init(shared_address(&shared.empty[threadIdx.x]), 2 * kWarpgroupSize);
    fence_async_proxy();
  }
  __syncthreads();
  allow_next();
  wait_for_previous();
  const int role = uniform_warpgroup();
  if (role == 0) {
    shrink_registers<112>();
    produce(p, shared);
  } else if (role == 1) {
    grow_registers<216>();
    lead(p, shared);
  } else {
    grow_registers<176>();
    follow(p, shared);
  }
#endif
}

}  // namespace

void attend_prompts_wgmma(Queue& queue, const Attention& attention) {
  const int rows = attention.windows.args.q.rows - attention.first_prompt_row;
  const int across = ceil_div(attention.heads, kBlockHeads);
  queue.launch(attend_wgmma_kernel,
               {.grid = dim3(std::min(rows, queue.sm_count() / across), across),
                .threads = kThreads,
                .shared_bytes = sizeof(Shared) + kSwizzleBytes},
               attention);
}

}  // namespace plait::cuda::sparse
