// The warpgroup of the Hopper product that fills the stages of shared memory.
//
// Each warp copies a quarter of a tile's weights. Consecutive swizzled rows come as one more bulk
// copy. Any others are gathered, each thread taking 16 bytes of every sixteenth row. A warp takes
// several cycles for each instruction, so long paths here starve the tensor cores.
#pragma once

#include "backends/cuda/matmul/tile_walk.cuh"
#include "backends/cuda/matmul/tiles.cuh"
#include "backends/cuda/ptx/hopper.cuh"
#include "backends/cuda/ptx/pace.cuh"

namespace plait::cuda {

template <int kRowsIn, int kHalfIn, int kStagesIn>
struct Shape {
  static constexpr int kRows = kRowsIn;
  static constexpr int kHalf = kHalfIn;
  static constexpr int kStages = kStagesIn;
  static constexpr int kConsumers = kRows / 64;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupSize;

  struct Stage {
    std::byte x[kRows * kBlockBytes];
    std::byte weights[2 * kHalf * kBlockBytes];
  };
  struct alignas(16) Scales {
    float x[kRows];
    float halves[2];
  };
  struct Shared {
    Stage stages[kStages];
    Scales scales[kStages];
    uint64_t full[kStages];
    uint64_t empty[kStages];
    uint64_t begun;  // The experts' lists are ready.
    Claims claims;
    ExpertTiles experts;
  };

  struct Cursor {
    int stage = 0;
    uint32_t parity = 0;

    __device__ void advance() {
      if (++stage < kStages) return;
      stage = 0;
      parity ^= 1;
    }
  };
};

template <typename S>
using Schedule = TileSchedule<S::kRows, S::kHalf>;

#if PLAIT_HOPPER

template <bool kFp8, typename S>
class Producer {
 public:
  // At a stage's `full` barrier: one for each warp's weights, and one for each thread that loops.
  __device__ static int arrivals(const Product& p) { return 4 + (gathers(p) ? kWarpgroupSize : 4); }

  __device__ Producer(const Product& p, const Schedule<S>& schedule, typename S::Shared& shared)
      : p_(p), schedule_(schedule), shared_(shared), warp_(uniform_warp()) {}

  // Memory would idle while the experts' lists are made, so the first experts are brought to L2 in
  // the hope that they are wanted.
  __device__ static void guess_weights(const Product& p, const uint64_t& begun) {
    constexpr int kMostBytes = 32 << 20;
    const int turn_bytes = gridDim.x * 4 * kQuarterBytes;
    const Tile tile = Schedule<S>::guess(p, blockIdx.x);
    const std::byte* from = Schedule<S>::weights(p, tile, uniform_warp() * kQuarterRows).elements;
    Pace pace = Pace::staggered(turn_bytes / kMemoryBytesPerCycle);
#pragma unroll 1
    for (int block = 0; block < min(p.weight.blocks, kMostBytes / turn_bytes);) {
      if (__any_sync(kAllLanes, barrier_test(shared_address(&begun), 0))) return;
      if (__any_sync(kAllLanes, pace.early())) {
        __nanosleep(50);
        continue;
      }
      if (elected()) bulk_prefetch(from + block * kPanelBytes, kQuarterBytes);
      ++block;
      pace.advance();
    }
  }

  __device__ void run() {
    if (p_.foreseen() && blockIdx.x < schedule_.count()) start_early();
    if (!p_.settled) wait_for_previous();
    for (; walk_.index() < schedule_.count(); walk_.advance(), fetched_ = 0) {
      const Tile tile = schedule_.at_in_warp(walk_.index());
      if (gathers(p_)) {
        gather_tile(tile);
      } else {
        copy_tile(tile);
      }
    }
    commit_copies();
    wait_copies<0>();
  }

 private:
  using Weights = typename Schedule<S>::Weights;
  static constexpr int kQuarterRows = S::kHalf / 2;
  static constexpr int kQuarterBytes = kQuarterRows * kBlockBytes;

  __device__ static bool gathers(const Product& p) {
    return p.expert_count > 0 ? !p.x.tiled : !p.x.swizzled;
  }

  __device__ Weights weights_of(const Tile& tile) const {
    return Schedule<S>::weights(p_, tile, warp_ * kQuarterRows);
  }

  __device__ void start_early() {
    fetched_ = min(p_.weight.blocks, S::kStages);
    const Weights weights = weights_of(schedule_.at_in_warp(blockIdx.x));
#pragma unroll 1
    for (int block = 0; block < fetched_; ++block) {
      if (elected()) fetch_weights(weights, block, block);
    }
  }

  __device__ void fetch_weights(const Weights& from, int block, int stage) const {
    const uint32_t full = shared_address(&shared_.full[stage]);
    const uint32_t to = shared_address(shared_.stages[stage].weights) + warp_ * kQuarterBytes;
    barrier_expect(full, kQuarterBytes);
    if (once_) {
      bulk_load_once(to, from.elements + block * kPanelBytes, kQuarterBytes, full);
    } else {
      bulk_load(to, from.elements + block * kPanelBytes, kQuarterBytes, full);
    }
    if (kFp8 && warp_ % 2 == 0) {
      copy_word_async(shared_address(&shared_.scales[stage].halves[warp_ / 2]),
                      from.scales + block);
    }
  }

  // Fills a stage for each block of the tile. fetch_rows(block, stage) brings the next of its rows.
  template <typename FetchRows>
  __device__ void fill_stages(const Tile& tile, FetchRows fetch_rows) {
    const Weights weights = weights_of(tile);
    const int claim_block = warp_ == 0 ? p_.weight.blocks - 1 : -1;
    int claim = 0;
#pragma unroll 1
    for (int block = 0; block < p_.weight.blocks; ++block, cursor_.advance()) {
      // Late, so that the tile goes to a block that is about to need one.
      if (block == claim_block && threadIdx.x == 0) claim = walk_.claim();
      barrier_wait(shared_address(&shared_.empty[cursor_.stage]), cursor_.parity);
      if (block >= fetched_ && elected()) fetch_weights(weights, block, cursor_.stage);
      fetch_rows(block, cursor_.stage);
    }
    if (threadIdx.x == 0) walk_.announce(claim);
  }

  // The second warp brings the rows, and the fourth their scales.
  __device__ void copy_tile(const Tile& tile) {
    const bool scales = warp_ == 3;
    const bool copies = warp_ == 1 || (kFp8 && scales);
    const int64_t stride = scales ? sizeof(float) * p_.x.scale_stride : p_.x.block_stride;
    const std::byte* from =
        scales ? reinterpret_cast<std::byte*>(p_.x.scales + tile.place) : p_.x.at(tile.place, 0);
    const int bytes = scales ? sizeof(float) * round_up(tile.rows, 4) : tile.rows * kBlockBytes;
    fill_stages(tile, [&](int, int stage) {
      const uint32_t full = shared_address(&shared_.full[stage]);
      const uint32_t to = scales ? shared_address(shared_.scales[stage].x)
                                 : shared_address(shared_.stages[stage].x);
      if (!copies) {
        if (elected()) barrier_arrive_after_copies(full);
      } else if (elected()) {
        barrier_expect(full, bytes);
        bulk_load(to, from, bytes, full);
      }
      from += stride;
    });
  }

  // Each of the eight threads that share rows looks up one, and brings its scales.
  __device__ void gather_tile(const Tile& tile) {
    constexpr int kEach = S::kRows / 16;
    const int own_row = threadIdx.x / 8 + threadIdx.x % 8 * 16;
    const int row = own_row < tile.rows ? tile.output_row(own_row) / p_.outputs_per_input : -1;
    const int piece = threadIdx.x % 8 * 16;
    const uint32_t place = swizzle(threadIdx.x / 8, piece);
    int pieces[kEach];  // In 16 bytes from the start of a block. Negative if absent.
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int from = __shfl_sync(kAllLanes, row, i, 8);
      pieces[i] = from * static_cast<int>(p_.x.row_stride / 16) +
                  (piece / 16 ^ (p_.x.swizzled ? from & 7 : 0));
      if (from < 0) pieces[i] = -1;
    }
    const std::byte* rows = p_.x.data;
    const float* scale = p_.x.scales + row;
    fill_stages(tile, [&](int block, int stage) {
      const bool inside = kFp8 || block * kBlockBytes + piece < p_.x.row_bytes;
      const uint32_t to = shared_address(shared_.stages[stage].x) + place;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        asm volatile("" : "+r"(pieces[i]));  // Or each would be kept widened, in two registers.
        const uint4* from = reinterpret_cast<const uint4*>(rows) + (inside ? pieces[i] : 0);
        if (pieces[i] >= 0) copy_async(to + i * 16 * kBlockBytes, from, inside);
      }
      if (kFp8 && row >= 0)
        copy_word_async(shared_address(&shared_.scales[stage].x[own_row]), scale);
      barrier_arrive_after_copies(shared_address(&shared_.full[stage]));
      rows += p_.x.block_stride;
      scale += p_.x.scale_stride;
    });
  }

  const Product& p_;
  const Schedule<S>& schedule_;
  typename S::Shared& shared_;
  const int warp_;
  // Otherwise other tiles want the same weights.
  const bool once_ = S::kRows == 64 && p_.rows <= S::kRows * max(p_.expert_count / 4, 1);
  TileWalk walk_{p_.counter, shared_.claims};
  typename S::Cursor cursor_{.parity = 1};
  int fetched_ = 0;  // Blocks of the first tile whose weights did not wait for the previous kernel.
};

#endif

}  // namespace plait::cuda
