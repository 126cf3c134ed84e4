// Attention for prompt rows on Hopper. Contract: ops/attention.h.
// Work      One block for 128 queries of one KV head (prompt.cuh). One thread copies pages in, and
//           two warpgroups of 64 queries take turns at the tensor cores. In its turn, a warpgroup
//           starts one page's scores and the previous page's outputs; its softmax runs behind them.
//           Where that would leave multiprocessors idle, a block takes only one run (runs.h).
// Order     Pages ascend within a run; dimensions and tokens ascend in steps of 16.
// Roofline  Bound by the tensor cores, with shared memory close behind: a product of 64 by 64 reads
//           as fast as that can deliver. So part of each query stays in registers.
// Measure   op_bench attention
#include "backends/cuda/attention/prompt.cuh"
#include "backends/cuda/attention/runs.h"
#include "backends/cuda/attention/wgmma.cuh"

namespace plait::cuda::attn {
namespace {

constexpr int kConsumers = 2;
constexpr int kConsumerQueries = 64;
constexpr int kQueries = kConsumers * kConsumerQueries;
constexpr int kThreads = (1 + kConsumers) * kWarpgroupSize;
constexpr int kStages = 2;
static_assert(kQueries == kWgmmaQueries && kQueries / kWarpQueries == kWgmmaWarps);
static_assert(kRunPages % (2 * kStages) == 0);

struct WgmmaParams {
  Params op;
  Runs runs;
};

template <int kDim>
struct Shared {
  std::byte queries[kConsumers][Tile<kDim>::kBytes];
  std::byte tiles[2][kStages][Tile<kDim>::kBytes];  // Keys, then values.
  uint64_t full[2][kStages];
  uint64_t empty[2][kStages];
};

__global__ void clear_folded_kernel(const Runs runs) {
  allow_next();
  wait_for_previous();
  for (int i = threadIdx.x; i < runs.split * kWgmmaWarps; i += blockDim.x) runs.folded[i] = 0;
}

#if PLAIT_HOPPER

// A block's queries, and its pages of theirs.
struct Work {
  int index;  // Of the block of queries.
  int first_page;
  int end_page;
};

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
__device__ void produce(const Params& p, const PromptBlock<kQueries>& block, const Work& work,
                        Shared<kDim>& shared) {
  const Ring<kDim> keys(shared, 0);
  const Ring<kDim> values(shared, 1);
  const std::byte* source = block.keys<kDim>(p, work.first_page);
  wait_for_previous();
  keys.fill(work.first_page, source);
  for (int page = work.first_page; page < work.end_page; ++page) {
    const std::byte* values_source = source + Tile<kDim>::kBytes;
    if (page + 1 < work.end_page) {
      source = block.keys<kDim>(p, page + 1);
      keys.fill(page + 1, source);
    }
    values.fill(page, values_source);
  }
}

// Named barriers: one for each consumer's turn, then one for each consumer's own warps.
__device__ void wait_for_turn(int consumer) {
  sync_threads(1 + consumer, kConsumers * kWarpgroupSize);
}

__device__ void pass_turn(int consumer) {
  asm volatile("bar.arrive %0, %1;" ::"r"(1 + (consumer ^ 1)), "n"(kConsumers * kWarpgroupSize)
               : "memory");
}

__device__ void sync_consumer(int consumer) {
  sync_threads(1 + kConsumers + consumer, kWarpgroupSize);
}

// Both are for a whole warp, and order its fold with the block that has the run before, or after.
__device__ void wait_for_runs(const int* folded, int count) {
  for (int seen = 0; seen < count;) {
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(seen) : "l"(folded) : "memory");
  }
  __syncwarp();
}

__device__ void announce_runs(int* folded, int count) {
  __threadfence();
  __syncwarp();
  if (threadIdx.x % kWarpSize != 0) return;
  asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(folded), "r"(count) : "memory");
}

template <int kDim, bool kRuns>
__device__ void consume(const Params& p, const Runs& runs, const PromptBlock<kQueries>& block,
                        const Work& work, Shared<kDim>& shared, int warp_index) {
  using T = Tile<kDim>;
  using Warp = PromptWarp<kDim, kQueries>;
  constexpr int kSteps = kDim / 16;
  constexpr int kHeldSteps = kSteps < 8 ? kSteps : 8;
  const int consumer = warp_index / (kConsumerQueries / kWarpQueries);
  const int lane = threadIdx.x % kWarpSize;
  const Ring<kDim> keys(shared, 0);
  const Ring<kDim> values(shared, 1);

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

  typename Warp::Scores scores;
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

  const auto attend_run = [&](int first, int end) {
#pragma unroll
    for (float& score : scores) score = 0;  // Or their registers would be kept through a fold.
    if (consumer == 1 && first + 1 < end) pass_turn(consumer);
    start_scores(keys.acquire(first));
    wgmma_wait<0>();
    pin_registers(scores);
    keys.release(first);
    warp.softmax(scores, first);
    Warp::pack(scores, probabilities);

    for (int page = first + 1; page < end; ++page) {
      const uint64_t key_tile = keys.acquire(page);
      wait_for_turn(consumer);
      start_scores(key_tile);
      start_outputs(values.acquire(page - 1));
      if (consumer == 0 || page + 1 < end) pass_turn(consumer);

      wgmma_wait<1>();
      pin_registers(scores);
      keys.release(page);
      warp.softmax(scores, page);
      pin_registers(scores);
      // Without a branch here, the assembler moves the wait below to before the softmax. With
      // runs it moves the softmax down instead, unless the branch depends on it.
      if ((!kRuns || warp.softmax_done()) && page + 1 < end) keys.acquire(page + 1);

      wgmma_wait<0>();
      pin_registers(outputs);
      values.release(page - 1);
      warp.rescale(outputs);
      Warp::pack(scores, probabilities);
    }

    start_outputs(values.acquire(end - 1));
    wgmma_wait<0>();
    pin_registers(outputs);
    values.release(end - 1);
  };

  if constexpr (!kRuns) {
    attend_run(0, block.pages());
  } else {
    const bool split = work.index >= runs.whole;
    const auto fold = [&] {
      return runs.folds + int64_t{work.index * kWgmmaWarps + warp_index} * Runs::fold_size(kDim);
    };
    const auto folded = [&] {
      return runs.folded + (work.index - runs.whole) * kWgmmaWarps + warp_index;
    };
    for (int first = work.first_page;; first += kRunPages) {
      const int end = min(first + kRunPages, block.pages());
      attend_run(first, end);
      if (first > 0) {
        if (split) wait_for_runs(folded(), first / kRunPages);
        warp.fold_earlier(outputs, fold());
      }
      if (end == block.pages()) break;
      warp.set_aside(outputs, fold());
      if (split) return announce_runs(folded(), end / kRunPages);
    }
  }
  warp.finish(outputs);
}

#endif  // PLAIT_HOPPER

// Without kRuns no query has a second run, and a block starts sooner.
template <int kDim, bool kRuns>
__global__ void __launch_bounds__(kThreads, 1)
    prompt_wgmma_kernel([[maybe_unused]] const __grid_constant__ WgmmaParams params) {
#if PLAIT_HOPPER
  extern __shared__ __align__(kSlabBytes) std::byte prompt_wgmma_memory[];
  auto& shared = *reinterpret_cast<Shared<kDim>*>(prompt_wgmma_memory);
  allow_next();
  const auto& [p, runs] = params;
  const int past_whole = kRuns ? static_cast<int>(blockIdx.x) - runs.whole : -1;
  const int run = past_whole < 0 ? 0 : past_whole / runs.split;
  const int index = blockIdx.x - run * runs.split;
  const PromptBlock<kQueries> block(p, index, runs.whole + runs.split);
  if (!block.holds(0) || run * kRunPages >= block.pages()) return;
  const Work work{index, run * kRunPages,
                  past_whole < 0 ? block.pages() : min((run + 1) * kRunPages, block.pages())};
  if (threadIdx.x == 0) {
    Ring<kDim>(shared, 0).init();
    Ring<kDim>(shared, 1).init();
    fence_async_proxy();
  }
  __syncthreads();

  const int warp = uniform_warp();
  constexpr int kProducerWarps = kWarpgroupSize / kWarpSize;
  if (warp < kProducerWarps) {
    shrink_registers<24>();
    if (threadIdx.x == 0) produce(p, block, work, shared);
  } else {
    grow_registers<240>();
    consume<kDim, kRuns>(p, runs, block, work, shared, warp - kProducerWarps);
  }
#endif
}

}  // namespace

void attend_prompts_wgmma(Queue& queue, const Params& params, const Runs& runs) {
  const int dim = params.head_dim;
  if (runs.split > 0) queue.launch(clear_folded_kernel, {.grid = dim3(1), .threads = 256}, runs);
  const auto kernel =
      runs.most > 1
          ? for_head_dim(dim, prompt_wgmma_kernel<64, true>, prompt_wgmma_kernel<128, true>,
                         prompt_wgmma_kernel<256, true>)
          : for_head_dim(dim, prompt_wgmma_kernel<64, false>, prompt_wgmma_kernel<128, false>,
                         prompt_wgmma_kernel<256, false>);
  queue.launch(kernel,
               {.grid = dim3(runs.whole + runs.split * runs.most),
                .threads = kThreads,
                .shared_bytes = for_head_dim(dim, sizeof(Shared<64>), sizeof(Shared<128>),
                                             sizeof(Shared<256>))},
               WgmmaParams{params, runs});
}

}  // namespace plait::cuda::attn
