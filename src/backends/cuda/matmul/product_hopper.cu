// The tiled product on Hopper: persistent blocks in which one warpgroup fetches, and one for every
// 64 rows multiplies. Weights arrive by bulk copies, and rows by gathering ones, so the same kernel
// serves a matrix and a bank of experts.
#include <algorithm>

#include "backends/cuda/matmul/epilogue.cuh"
#include "backends/cuda/ptx/wgmma.cuh"

namespace plait::cuda {
namespace {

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
  struct Scales {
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

#if PLAIT_HOPPER

template <typename S>
using Schedule = TileSchedule<S::kRows, S::kHalf>;

template <bool kFp8, typename S>
__device__ __forceinline__ void produce(const Product& p, const Schedule<S>& schedule,
                                        typename S::Shared& shared) {
  // Each warp copies a quarter of the weights, and each thread 16 bytes of every sixteenth row.
  constexpr int kQuarterRows = S::kHalf / 2;
  constexpr int kQuarterBytes = kQuarterRows * kBlockBytes;
  constexpr int kGathered = S::kRows / 16;
  const int thread = threadIdx.x;
  const int warp = thread / kWarpSize;
  const bool leader = thread % kWarpSize == 0;
  const int piece = thread % 8 * 16;
  const int blocks = p.weight.blocks;

  const auto fetch_weights = [&](const auto& from, int block, int stage) {
    const uint32_t full = shared_address(&shared.full[stage]);
    const uint32_t to = shared_address(shared.stages[stage].weights) + warp * kQuarterBytes;
    barrier_expect(full, kQuarterBytes);
    bulk_load(to, from.elements + int64_t{block} * kPanelBytes, kQuarterBytes, full);
    if (kFp8 && warp % 2 == 0) {
      copy_word_async(shared_address(&shared.scales[stage].halves[warp / 2]), from.scales + block);
    }
  };

  int fetched = 0;  // Blocks of the first tile whose weights did not wait for the previous kernel.
  if (p.expert_count == 0 && blockIdx.x < schedule.count()) {
    fetched = min(blocks, S::kStages);
    const auto weights = schedule.weights(schedule.at(blockIdx.x), warp * kQuarterRows);
    for (int block = 0; leader && block < fetched; ++block) fetch_weights(weights, block, block);
  }
  wait_for_previous();

  typename S::Cursor cursor{.parity = 1};
  for (int index = blockIdx.x; index < schedule.count(); index += gridDim.x) {
    const Tile tile = schedule.at(index);
    const auto weights = schedule.weights(tile, warp * kQuarterRows);
    const auto input_row = [&](int i) {
      return i < tile.rows ? tile.output_row(i) / p.outputs_per_input : -1;
    };
    // Each of the eight threads that share a row looks up one, whose scales it also copies.
    const int own = thread / 8 + thread % 8 * 16;
    const int own_row = input_row(own);
    int rows[kGathered];
#pragma unroll
    for (int i = 0; i < kGathered; ++i) rows[i] = __shfl_sync(kAllLanes, own_row, i, 8);
    const int stride = static_cast<int>(p.x.stride_bytes);

    for (int block = 0; block < blocks; ++block, cursor.advance()) {
      barrier_wait(shared_address(&shared.empty[cursor.stage]), cursor.parity);
      if (leader && block >= fetched) fetch_weights(weights, block, cursor.stage);
      const int byte = block * kBlockBytes + piece;
      const bool inside = kFp8 || byte < p.x.row_bytes;
      const std::byte* from = p.x.data + (inside ? byte : 0);
      const uint32_t to =
          shared_address(shared.stages[cursor.stage].x) + swizzle(thread / 8, piece);
#pragma unroll
      for (int i = 0; i < kGathered; ++i) {
        if (rows[i] >= 0)
          copy_async(to + i * 16 * kBlockBytes, from + int64_t{rows[i]} * stride, inside);
      }
      if (kFp8 && thread < tile.rows && tile.list == nullptr) {
        copy_word_async(shared_address(&shared.scales[cursor.stage].x[thread]),
                        p.x.scales + int64_t{block} * p.x.scale_stride + tile.first_row + thread);
      } else if (kFp8 && own_row >= 0 && tile.list != nullptr) {
        copy_word_async(shared_address(&shared.scales[cursor.stage].x[own]),
                        p.x.scales + int64_t{block} * p.x.scale_stride + own_row);
      }
      barrier_arrive_after_copies(shared_address(&shared.full[cursor.stage]));
    }
    fetched = 0;
  }
  commit_copies();
  wait_copies<0>();
}

template <bool kFp8, typename S>
__device__ __forceinline__ void consume(const Product& p, const Schedule<S>& schedule,
                                        typename S::Shared& shared) {
  constexpr int kHalf = S::kHalf;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0) - 4;
  const int lane = threadIdx.x % kWarpSize;
  const int group_row = warp / 4 * 64;
  const int upper_row = warp * 16 + lane / 4;
  wait_for_previous();

  typename S::Cursor cursor;
  const auto acquire = [&] {
    barrier_wait(shared_address(&shared.full[cursor.stage]), cursor.parity);
  };
  const auto release = [&] {
    __syncwarp();
    if (lane == 0) barrier_arrive(shared_address(&shared.empty[cursor.stage]));
    cursor.advance();
  };

  for (int index = blockIdx.x; index < schedule.count(); index += gridDim.x) {
    const Tile tile = schedule.at(index);
    if (S::kConsumers > 1 && __shfl_sync(kAllLanes, tile.rows, 0) <= group_row) {
      for (int block = 0; block < p.weight.blocks; ++block) {
        acquire();
        release();
      }
      continue;
    }
    const Corner corner = corner_of(tile, warp * 16);
    Accumulators<kHalf> acc;
    float partials[kHalf < 64 ? kHalf : 64] = {};
#pragma unroll 1
    for (int block = 0; block < p.weight.blocks; ++block) {
      acquire();
      const typename S::Scales& scales = shared.scales[cursor.stage];
      const float upper = kFp8 ? scales.x[upper_row] : 1;
      const float lower = kFp8 ? scales.x[upper_row + 8] : 1;
      const float first = kFp8 ? scales.halves[0] : 1;
      const float second = kFp8 ? scales.halves[1] : 1;
      const uint32_t x = shared_address(shared.stages[cursor.stage].x) + group_row * kBlockBytes;
      const uint32_t weights = shared_address(shared.stages[cursor.stage].weights);

      multiply_block<kFp8>(partials, x, weights);
      if constexpr (kHalf == 128) {
        acc.template add<0, 0>(partials, upper * first, lower * first);
        multiply_block<kFp8>(partials, x, weights + kHalf * kBlockBytes);
        release();
        acc.template add<1, 0>(partials, upper * second, lower * second);
      } else {
        release();
        acc.template add<0, 0>(partials, upper * first, lower * first);
        acc.template add<1, kHalf / 2>(partials, upper * second, lower * second);
      }
    }
    store_tile(p, corner, acc);
  }
}

#endif

template <bool kFp8, typename S>
__global__ void __launch_bounds__(S::kThreads, 1)
    product_kernel(const __grid_constant__ Product p) {
#if PLAIT_HOPPER
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<typename S::Shared*>(memory);
  allow_next();
  if (threadIdx.x < S::kStages) {
    barrier_init(shared_address(&shared.full[threadIdx.x]), kWarpgroupSize + 4);
    barrier_init(shared_address(&shared.empty[threadIdx.x]), 4 * S::kConsumers);
    fence_async_proxy();
  }
  __syncthreads();
  const Schedule<S> schedule(p, shared.experts);

  constexpr bool kShiftRegisters = S::kRows == 128 && S::kHalf == 128;
  if (threadIdx.x < kWarpgroupSize) {
    if constexpr (kShiftRegisters) shrink_registers<40>();
    produce<kFp8, S>(p, schedule, shared);
  } else {
    if constexpr (kShiftRegisters) grow_registers<232>();
    consume<kFp8, S>(p, schedule, shared);
  }
#endif
}

template <typename S>
void launch(Queue& queue, const Product& product, int tiles) {
  queue.launch(product.weight.fp8 ? product_kernel<true, S> : product_kernel<false, S>,
               {.grid = dim3(std::min(tiles, queue.sm_count())),
                .threads = S::kThreads,
                .shared_bytes = sizeof(typename S::Shared)},
               product);
}

}  // namespace

// The small tiles leave half of the shared memory to the next kernel.
void multiply_hopper(Queue& queue, const Product& product, TileShape tile, int tiles) {
  if (tile.rows == 128) {
    if (tile.half == 128) return launch<Shape<128, 128, 4>>(queue, product, tiles);
    return launch<Shape<128, 64, 6>>(queue, product, tiles);
  }
  if (tile.half == 128) return launch<Shape<64, 128, 5>>(queue, product, tiles);
  if (tile.half == 64) return launch<Shape<64, 64, 4>>(queue, product, tiles);
  launch<Shape<64, 32, 6>>(queue, product, tiles);
}

}  // namespace plait::cuda
