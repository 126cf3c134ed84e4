// The warpgroup of the Hopper product that fills the stages of shared memory.
//
// Each warp copies a quarter of a tile's weights. Consecutive swizzled rows come as one more bulk
// copy. Any others are gathered, each thread taking 16 bytes of every sixteenth row.
#pragma once

#include "backends/cuda/matmul/tiles.cuh"
#include "backends/cuda/ptx/hopper.cuh"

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
      : p_(p),
        schedule_(schedule),
        shared_(shared),
        warp_(__shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0)) {}

  __device__ void run() {
    if ((p_.expert_count == 0 || p_.lists_settled) && blockIdx.x < schedule_.count()) {
      fetched_ = min(p_.weight.blocks, S::kStages);
      const Weights weights = weights_of(schedule_.at(blockIdx.x));
      for (int block = 0; leads() && block < fetched_; ++block)
        fetch_weights(weights, block, block);
    }
    wait_for_previous();
    if (gathers(p_)) {
      gather_tiles();
    } else if (leads()) {
      copy_tiles();
    }
    commit_copies();
    wait_copies<0>();
  }

 private:
  using Weights = typename Schedule<S>::Weights;
  static constexpr int kQuarterRows = S::kHalf / 2;
  static constexpr int kQuarterBytes = kQuarterRows * kBlockBytes;

  // What a thread needs of a tile to gather it.
  struct Gathered {
    Weights weights;
    int output_row;  // Each of the eight threads that share rows looks up one. Negative if absent.
  };

  __device__ static bool gathers(const Product& p) { return p.expert_count > 0 || !p.x.swizzled; }
  __device__ static bool leads() { return threadIdx.x % kWarpSize == 0; }
  __device__ static int own_row() { return threadIdx.x / 8 + threadIdx.x % 8 * 16; }

  __device__ Weights weights_of(const Tile& tile) const {
    return schedule_.weights(tile, warp_ * kQuarterRows);
  }

  __device__ void fetch_weights(const Weights& from, int block, int stage) const {
    const uint32_t full = shared_address(&shared_.full[stage]);
    const uint32_t to = shared_address(shared_.stages[stage].weights) + warp_ * kQuarterBytes;
    barrier_expect(full, kQuarterBytes);
    if (S::kRows == 64 && p_.rows <= S::kRows * max(p_.expert_count / 4, 1)) {
      bulk_load_once(to, from.elements + block * kPanelBytes, kQuarterBytes, full);
    } else {  // Other tiles want the same weights.
      bulk_load(to, from.elements + block * kPanelBytes, kQuarterBytes, full);
    }
    if (kFp8 && warp_ % 2 == 0) {
      copy_word_async(shared_address(&shared_.scales[stage].halves[warp_ / 2]),
                      from.scales + block);
    }
  }

  // For one thread of each warp. The second warp brings the rows, and the fourth their scales.
  __device__ void copy_tiles() {
    const bool scales = warp_ == 3;
    const bool copies = warp_ == 1 || (kFp8 && scales);
    const int64_t stride = scales ? sizeof(float) * p_.x.scale_stride : p_.x.block_stride;
    for (int index = blockIdx.x; index < schedule_.count(); index += gridDim.x, fetched_ = 0) {
      const Tile tile = schedule_.at(index);
      const Weights weights = weights_of(tile);
      const std::byte* from = scales ? reinterpret_cast<std::byte*>(p_.x.scales + tile.first_row)
                                     : p_.x.at(tile.first_row, 0);
      const int bytes = scales ? sizeof(float) * round_up(tile.rows, 4) : tile.rows * kBlockBytes;
#pragma unroll 1
      for (int block = 0; block < p_.weight.blocks; ++block, from += stride, cursor_.advance()) {
        const int stage = cursor_.stage;
        const uint32_t full = shared_address(&shared_.full[stage]);
        barrier_wait(shared_address(&shared_.empty[stage]), cursor_.parity);
        if (block >= fetched_) fetch_weights(weights, block, stage);
        if (copies) {
          barrier_expect(full, bytes);
          bulk_load(scales ? shared_address(shared_.scales[stage].x)
                           : shared_address(shared_.stages[stage].x),
                    from, bytes, full);
        } else {
          barrier_arrive_after_copies(full);
        }
      }
    }
  }

  __device__ Gathered look_up(int index) const {
    if (index >= schedule_.count()) return {};
    const Tile tile = schedule_.at(index);
    return {weights_of(tile), own_row() < tile.rows ? tile.output_row(own_row()) : -1};
  }

  // A tile's list of rows is read while the tile before it is being fetched.
  __device__ void gather_tiles() {
    constexpr int kEach = S::kRows / 16;
    const int piece = threadIdx.x % 8 * 16;
    const uint32_t place = swizzle(threadIdx.x / 8, piece);
    Gathered next = look_up(blockIdx.x);
    for (int index = blockIdx.x; index < schedule_.count(); index += gridDim.x, fetched_ = 0) {
      const Weights weights = next.weights;
      const int row = next.output_row < 0 ? -1 : next.output_row / p_.outputs_per_input;
      next = look_up(index + gridDim.x);
      int pieces[kEach];  // In 16 bytes from the start of a block. Negative if absent.
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const int from = __shfl_sync(kAllLanes, row, i, 8);
        pieces[i] = from < 0 ? -1 : (p_.x.at(from, piece) - p_.x.data) / 16;
      }
      const std::byte* rows = p_.x.data;
      const float* scale = p_.x.scales + row;
#pragma unroll 1
      for (int block = 0; block < p_.weight.blocks; ++block, cursor_.advance()) {
        const int stage = cursor_.stage;
        barrier_wait(shared_address(&shared_.empty[stage]), cursor_.parity);
        if (leads() && block >= fetched_) fetch_weights(weights, block, stage);
        const bool inside = kFp8 || block * kBlockBytes + piece < p_.x.row_bytes;
        const uint32_t to = shared_address(shared_.stages[stage].x) + place;
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          const uint4* from = reinterpret_cast<const uint4*>(rows) + (inside ? pieces[i] : 0);
          if (pieces[i] >= 0) copy_async(to + i * 16 * kBlockBytes, from, inside);
        }
        if (kFp8 && row >= 0)
          copy_word_async(shared_address(&shared_.scales[stage].x[own_row()]), scale);
        barrier_arrive_after_copies(shared_address(&shared_.full[stage]));
        rows += p_.x.block_stride;
        scale += p_.x.scale_stride;
      }
    }
  }

  const Product& p_;
  const Schedule<S>& schedule_;
  typename S::Shared& shared_;
  const int warp_;
  typename S::Cursor cursor_{.parity = 1};
  int fetched_ = 0;  // Blocks of the first tile whose weights did not wait for the previous kernel.
};

#endif

}  // namespace plait::cuda
