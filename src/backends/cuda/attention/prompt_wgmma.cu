// Attention for prompt rows on Hopper. Contract: ops/attention.h.
// Work      One block for 128 queries of one KV head (prompt.cuh). One thread copies pages in, and
//           two warpgroups of 64 queries take turns at the tensor cores. In its turn, a warpgroup
//           starts one page's scores and the previous page's outputs; its softmax runs behind them.
// Order     Pages ascend; dimensions and tokens ascend in steps of 16.
// Roofline  Bound by the tensor cores, with shared memory close behind: a product of 64 by 64 reads
//           as fast as that can deliver. So part of each query stays in registers.
// Measure   op_bench attention
#include "backends/cuda/attention/prompt.cuh"
#include "backends/cuda/attention/wgmma.cuh"

#ifndef HELD
#define HELD 8
#endif
#ifndef EARLY
#define EARLY 1
#endif
#ifndef TURNS
#define TURNS 1
#endif

namespace plait::cuda::attn {
namespace {

constexpr int kConsumers = 2;
constexpr int kConsumerQueries = 64;
constexpr int kQueries = kConsumers * kConsumerQueries;
constexpr int kThreads = (1 + kConsumers) * kWarpgroupSize;
constexpr int kStages = 2;

template <int kDim>
struct Shared {
  std::byte queries[kConsumers][Tile<kDim>::kBytes];
  std::byte tiles[2][kStages][Tile<kDim>::kBytes];  // Keys, then values.
  uint64_t full[2][kStages];
  uint64_t empty[2][kStages];
};

#if PLAIT_HOPPER

// The buffers that the pages' keys, or their values, pass through.
template <int kDim>
class Ring {
 public:
  __device__ Ring(Shared<kDim>& shared, int which)
      : tiles_(shared_address(shared.tiles[which])),
        full_(shared_address(shared.full[which])),
        empty_(shared_address(shared.empty[which])) {}

  __device__ void init() const {
    for (int stage = 0; stage < kStages; ++stage) {
      barrier_init(barrier(full_, stage), 1);
      barrier_init(barrier(empty_, stage), kQueries / kWarpQueries);
    }
  }

  __device__ void fill(unsigned page, const std::byte* from) const {
    barrier_wait(barrier(empty_, page), parity(page) ^ 1);
    barrier_expect(barrier(full_, page), Tile<kDim>::kBytes);
    bulk_load(tile(page), from, Tile<kDim>::kBytes, barrier(full_, page));
  }

  __device__ uint64_t acquire(unsigned page) const {
    barrier_wait(barrier(full_, page), parity(page));
    return tile_operand<kDim>(tile(page));
  }

  __device__ void release(unsigned page) const {
    if (threadIdx.x % kWarpSize == 0) barrier_arrive(barrier(empty_, page));
  }

 private:
  __device__ static uint32_t barrier(uint32_t first, unsigned page) {
    return first + page % kStages * sizeof(uint64_t);
  }
  __device__ static uint32_t parity(unsigned page) { return page / kStages % 2; }
  __device__ uint32_t tile(unsigned page) const {
    return tiles_ + page % kStages * Tile<kDim>::kBytes;
  }

  uint32_t tiles_;
  uint32_t full_;
  uint32_t empty_;
};

template <int kDim>
__device__ void produce(const Params& p, const PromptBlock<kQueries>& block, Shared<kDim>& shared) {
  const Ring<kDim> keys(shared, 0);
  const Ring<kDim> values(shared, 1);
  const int pages = block.pages();
  const std::byte* source = Tile<kDim>::keys(p, block.slot(), 0, block.kv_head());
  wait_for_previous();
  keys.fill(0, source);
  for (int page = 0; page < pages; ++page) {
    const std::byte* values_source = source + Tile<kDim>::kBytes;
    if (page + 1 < pages) {
      source = Tile<kDim>::keys(p, block.slot(), page + 1, block.kv_head());
      keys.fill(page + 1, source);
    }
    values.fill(page, values_source);
  }
}

// Named barriers: one for each consumer's turn, then one for each consumer's own warps.
__device__ void wait_for_turn(int consumer) {
  if (TURNS) sync_threads(1 + consumer, kConsumers * kWarpgroupSize);
}

__device__ void pass_turn(int consumer) {
  if (TURNS)
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + (consumer ^ 1)), "n"(kConsumers * kWarpgroupSize)
                 : "memory");
}

__device__ void sync_consumer(int consumer) {
  sync_threads(1 + kConsumers + consumer, kWarpgroupSize);
}

template <int kDim>
__device__ void consume(const Params& p, const PromptBlock<kQueries>& block, Shared<kDim>& shared,
                        int warp_index) {
  using T = Tile<kDim>;
  using Warp = PromptWarp<kDim, kQueries>;
  constexpr int kSteps = kDim / 16;
  constexpr int kHeldSteps = kSteps < HELD ? kSteps : HELD;
  const int consumer = warp_index / (kConsumerQueries / kWarpQueries);
  const int lane = threadIdx.x % kWarpSize;
  const Ring<kDim> keys(shared, 0);
  const Ring<kDim> values(shared, 1);
  const int pages = block.pages();

  Warp warp(p, block, warp_index);
  warp.prepare_queries(shared.queries[0]);
  fence_async_proxy();
  sync_consumer(consumer);
  const uint64_t queries = tile_operand<kDim>(shared_address(shared.queries[consumer]));
  uint32_t held[kHeldSteps][4];
#pragma unroll
  for (int step = 0; step < kHeldSteps; ++step) {
    load_matrices(held[step], shared_address(shared.queries) + warp_index * 2 * T::kGroupBytes +
                                  T::offset(lane % 16, 2 * step + lane / 16));
  }

  typename Warp::Scores scores = {};
  typename Warp::Probabilities probabilities;
  typename Warp::Outputs outputs = {};
  const auto start_scores = [&](uint64_t tile) {
    pin_registers(scores);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int offset = step / 4 * kSlabBytes + step % 4 * 2 * kPieceBytes;
      if (step < kHeldSteps) {
        wgmma_scores(scores, held[step], advance(tile, offset), step > 0);
      } else {
        wgmma_scores(scores, advance(queries, offset), advance(tile, offset), true);
      }
    }
    wgmma_commit();
  };
  const auto start_outputs = [&](uint64_t tile) {
    pin_registers(outputs);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < kPageTokens / 16; ++step) {
      wgmma_outputs(outputs, probabilities[step], advance(tile, step * 2 * T::kGroupBytes));
    }
    wgmma_commit();
  };

  if (consumer == 1 && pages > 1) pass_turn(consumer);
  start_scores(keys.acquire(0));
  wgmma_wait<0>();
  pin_registers(scores);
  keys.release(0);
  warp.softmax(scores, 0);
  Warp::pack(scores, probabilities);

  for (int page = 1; page < pages; ++page) {
    const uint64_t key_tile = keys.acquire(page);
    wait_for_turn(consumer);
    start_scores(key_tile);
    start_outputs(values.acquire(page - 1));
    if (consumer == 0 || page + 1 < pages) pass_turn(consumer);

    wgmma_wait<1>();
    pin_registers(scores);
    keys.release(page);
    warp.softmax(scores, page);
    pin_registers(scores);
    // Without a branch here, the assembler moves the wait below to before the softmax.
    if (EARLY && page + 1 < pages) keys.acquire(page + 1);

    wgmma_wait<0>();
    pin_registers(outputs);
    values.release(page - 1);
    warp.rescale(outputs);
    Warp::pack(scores, probabilities);
  }

  start_outputs(values.acquire(pages - 1));
  wgmma_wait<0>();
  pin_registers(outputs);
  warp.finish(outputs);
}

#endif  // PLAIT_HOPPER

template <int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    prompt_wgmma_kernel([[maybe_unused]] const __grid_constant__ Params p) {
#if PLAIT_HOPPER
  extern __shared__ __align__(kSlabBytes) std::byte prompt_wgmma_memory[];
  auto& shared = *reinterpret_cast<Shared<kDim>*>(prompt_wgmma_memory);
  allow_next();
  const PromptBlock<kQueries> block(p);
  if (!block.holds(0)) return;
  if (threadIdx.x == 0) {
    Ring<kDim>(shared, 0).init();
    Ring<kDim>(shared, 1).init();
    fence_async_proxy();
  }
  __syncthreads();

  // The shuffle tells the compiler that the whole warp agrees.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  constexpr int kProducerWarps = kWarpgroupSize / kWarpSize;
  if (warp < kProducerWarps) {
    shrink_registers<24>();
    if (threadIdx.x == 0) produce(p, block, shared);
  } else {
    grow_registers<240>();
    consume(p, block, shared, warp - kProducerWarps);
  }
#endif
}

}  // namespace

void attend_prompts_wgmma(Queue& queue, const Params& params) {
  const int dim = params.head_dim;
  queue.launch(for_head_dim(dim, prompt_wgmma_kernel<64>, prompt_wgmma_kernel<128>,
                            prompt_wgmma_kernel<256>),
               {.grid = prompt_grid<kQueries>(params),
                .threads = kThreads,
                .shared_bytes = for_head_dim(dim, sizeof(Shared<64>), sizeof(Shared<128>),
                                             sizeof(Shared<256>))},
               params);
}

}  // namespace plait::cuda::attn
