// The tiled product on Hopper: persistent blocks in which one warpgroup fetches, and one for every
// 64 rows multiplies. The same kernel serves a matrix and a bank of experts.
#include <algorithm>
#include <array>

#include "backends/cuda/matmul/epilogue.cuh"
#include "backends/cuda/matmul/producer.cuh"
#include "backends/cuda/ptx/wgmma.cuh"

namespace plait::cuda {
namespace {

#if PLAIT_HOPPER

// One stage's operands, and its scales for a thread's two rows in each half of the tile.
struct Block {
  uint32_t x;
  uint32_t weights;
  uint32_t empty;
  float2 first;
  float2 second;
};

// To L1, by one warp.
template <int kHalf>
__device__ __forceinline__ void prefetch_row_scales(const Product& p, const Tile& tile) {
  const int padded = p.weight.padded_rows;
  const int col = threadIdx.x % kWarpSize * (2 * kHalf / kWarpSize);
  const int index = p.weight.gated ? col / kHalf * padded + tile.first_col + col % kHalf
                                   : min(tile.first_col + col, padded - 1);
  prefetch_to_l1(tile.weight->row_scales + tile.section * padded + index);
}

// Integer sums have no order to keep, so they stay in the tensor cores' accumulators, and a block
// is started before the one before it has ended.
template <int kHalf, typename Acquire, typename Release>
__device__ __forceinline__ void sum_integers(int blocks, Acquire acquire, Release release,
                                             Accumulators<kHalf>& acc) {
  constexpr int kParts = kHalf == 128 ? 2 : 1;
  constexpr int kCount = kHalf / kParts;
  int sums[kParts][kCount] = {};
  const auto start = [&] {
    const Block block = acquire();
    wgmma_begin();
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      start_block<true, true>(sums[part], block.x, block.weights + part * kHalf * kBlockBytes);
    }
    wgmma_commit();
    return block;
  };
#pragma unroll
  for (auto& part : sums) pin_registers(part);
  Block running = start();
#pragma unroll 1
  for (int left = blocks - 1; left > 0; --left) {
    const Block next = start();
    wgmma_wait<1>();
    release(running);
    running = next;
  }
  wgmma_wait<0>();
#pragma unroll
  for (auto& part : sums) pin_registers(part);
  release(running);
#pragma unroll
  for (int i = 0; i < kHalf; ++i) acc.sums[i] = __int_as_float(sums[i / kCount][i % kCount]);
}

template <bool kFp8, int kHalf, typename Acquire, typename Release>
__device__ __forceinline__ void sum_floats(int blocks, Acquire acquire, Release release,
                                           Accumulators<kHalf>& acc) {
  float partials[kHalf < 64 ? kHalf : 64] = {};
  const auto add_both = [&](const auto& sums, const Block& block) {
    acc.template add<0, 0>(sums, block.first.x, block.first.y);
    acc.template add<1, kHalf / 2>(sums, block.second.x, block.second.y);
  };
  int left = blocks;
  if constexpr (kHalf == 32) {  // So small a product is all latency: two blocks share it.
    float others[kHalf] = {};
#pragma unroll 1
    for (; left >= 2; left -= 2) {
      const Block one = acquire();
      const Block two = acquire();
      multiply_two_blocks<kFp8>(partials, one.x, one.weights, others, two.x, two.weights);
      release(one);
      release(two);
      add_both(partials, one);
      add_both(others, two);
    }
  }
#pragma unroll 1
  for (; left > 0; --left) {
    const Block block = acquire();
    multiply_block<kFp8>(partials, block.x, block.weights);
    if constexpr (kHalf == 128) {
      acc.template add<0, 0>(partials, block.first.x, block.first.y);
      multiply_block<kFp8>(partials, block.x, block.weights + kHalf * kBlockBytes);
      release(block);
      acc.template add<1, 0>(partials, block.second.x, block.second.y);
    } else {
      release(block);
      add_both(partials, block);
    }
  }
}

template <Operand kOperand, typename S>
__device__ __forceinline__ void consume(const Product& p, const Schedule<S>& schedule,
                                        typename S::Shared& shared) {
  constexpr int kHalf = S::kHalf;
  constexpr bool kFp8 = kOperand == Operand::kFP8;
  constexpr bool kInt8 = kOperand == Operand::kInt8;
  const int warp = uniform_warp() - 4;
  const int lane = threadIdx.x % kWarpSize;
  const int group_row = warp / 4 * 64;
  const int upper_row = warp * 16 + lane / 4;
  if (!p.settled) wait_for_previous();
  allow_next();

  typename S::Cursor cursor;
  const auto acquire = [&] {
    barrier_wait(shared_address(&shared.full[cursor.stage]), cursor.parity);
    const typename S::Scales& scales = shared.scales[cursor.stage];
    const auto of_half = [&](int half) {
      return kFp8 ? float2{scales.x[upper_row] * scales.halves[half],
                           scales.x[upper_row + 8] * scales.halves[half]}
                  : float2{1, 1};
    };
    const Block block{.x = shared_address(shared.stages[cursor.stage].x) + group_row * kBlockBytes,
                      .weights = shared_address(shared.stages[cursor.stage].weights),
                      .empty = shared_address(&shared.empty[cursor.stage]),
                      .first = of_half(0),
                      .second = of_half(1)};
    cursor.advance();
    return block;
  };
  const auto release = [&](const Block& block) {
    __syncwarp();
    if (lane == 0) barrier_arrive(block.empty);
  };

  for (TileWalk walk(p.counter, shared.claims); walk.index() < schedule.count(); walk.advance()) {
    const Tile tile = schedule.at_in_warp(walk.index());
    // Without the vote, the loops below would lose their uniform registers.
    if (S::kConsumers > 1 && __all_sync(kAllLanes, tile.rows <= group_row)) {
      for (int block = 0; block < p.weight.blocks; ++block) release(acquire());
      continue;
    }
    const Corner corner = corner_of(p, tile, warp * 16);
    const bool scaled = kOperand != Operand::kBF16 && p.weight.row_scales != nullptr;
    if (scaled && warp == 0) prefetch_row_scales<kHalf>(p, tile);
    Accumulators<kHalf> acc;
    if constexpr (kInt8) {
      sum_integers(p.weight.blocks, acquire, release, acc);
    } else {
      sum_floats<kFp8>(p.weight.blocks, acquire, release, acc);
    }
    // The tile is looked up again, since the loops have no register to spare for it.
    if (scaled) scale_rows<kInt8>(p, schedule.at_in_warp(walk.index()), corner, acc);
    store_tile(p, corner, acc);
  }
  wait_for_previous();
}

#endif

template <Operand kOperand, typename S>
__global__ void __launch_bounds__(S::kThreads, 1)
    product_kernel(const __grid_constant__ Product p) {
#if PLAIT_HOPPER
  using Fetcher = Producer<kOperand == Operand::kFP8, S>;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<typename S::Shared*>(memory);
  if (threadIdx.x < Claims::kCount) {
    barrier_init(shared_address(&shared.claims.made[threadIdx.x]), 1);
  }
  if (threadIdx.x < S::kStages) {
    barrier_init(shared_address(&shared.full[threadIdx.x]), Fetcher::arrivals(p));
    barrier_init(shared_address(&shared.empty[threadIdx.x]), 4 * S::kConsumers);
    if (threadIdx.x == 0) barrier_init(shared_address(&shared.begun), 1);
    fence_async_proxy();
  }
  __syncthreads();
  const bool fetches = uniform_warp() < kWarpgroupSize / kWarpSize;
  if (!p.foreseen() && fetches) {
    Fetcher::guess_weights(p, shared.begun);
  } else if (!p.foreseen()) {
    wait_for_previous();
    if (threadIdx.x == kWarpgroupSize) barrier_arrive(shared_address(&shared.begun));
  }
  const Schedule<S> schedule(p, shared.experts);
  // No sooner, since the next product may read the lists without waiting.
  if (!p.holds_next) allow_next();

  constexpr bool kShiftRegisters = S::kRows == 128 && S::kHalf == 128;
  if (fetches) {
    if constexpr (kShiftRegisters) shrink_registers<56>();
    Fetcher(p, schedule, shared).run();
  } else {
    if constexpr (kShiftRegisters) grow_registers<224>();
    consume<kOperand, S>(p, schedule, shared);
  }
#endif
}

template <typename S>
void launch(Queue& queue, const Product& product, int tiles) {
  constexpr std::array kKernels{product_kernel<Operand::kBF16, S>, product_kernel<Operand::kFP8, S>,
                                product_kernel<Operand::kInt8, S>};
  queue.launch(kKernels.at(static_cast<size_t>(product.weight.input.type)),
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
