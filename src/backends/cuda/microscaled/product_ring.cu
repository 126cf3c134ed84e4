// The microscaled product on Hopper, for few rows.
// Work      A block for each panel and tile. Two warps keep a ring of stages filled, and four
//           multiply. Weights that are foreseen are fetched while earlier kernels run.
// Order     That of product.h.
// Roofline  Memory, and nearly as much the instructions that expand the weights. FP8 and FP4 tiles
//           have as many slabs in flight, and so end together.
#include <algorithm>

#include "backends/cuda/microscaled/panel.cuh"
#include "backends/cuda/ptx/pace.cuh"

namespace plait::cuda::mx {
namespace {

constexpr int kThreads = kWarpgroupSize + 2 * kWarpSize;

constexpr int kLeadBytes = 24 << 20;  // Half of an H100's L2.

struct Params {
  Product product;
  int early_blocks;  // Those that may start before the previous kernel has ended.
  int lead_bytes;    // How far beyond the ring a panel may be brought to L2.
  int period;        // Cycles between its early stages.
  // The next product's early fetches would compete, so it starts only once ours are asked for.
  bool holds_next_back;
};

template <int kTileRows, int kStageSlabs, int kStageCount, int kBlocksAtOnce>
struct Ring {
  static constexpr int kRows = kTileRows;
  static constexpr int kSlabs = kStageSlabs;
  static constexpr int kStages = kStageCount;
  static constexpr int kBlocks = kBlocksAtOnce;

  std::byte x[kStages][kSlabs][kRows * kLineBytes];
  std::byte weights[kStages][kSlabs * slab_bytes(false)];
  Results<kRows> results;
  uint64_t full[kStages];
  uint64_t empty[kStages];
  uint64_t begun;  // The previous kernel has ended.
};

#if PLAIT_HOPPER

// By one thread.
template <typename Shared>
__device__ __forceinline__ void fetch_weights(const Params& params, Shared& shared,
                                              const Tile& tile, int panel) {
  const Product& p = params.product;
  const std::byte* from = p.panel(tile, panel);
  const int bytes = Shared::kSlabs * slab_bytes(p.fp4(tile));
  const int steps = p.weight.slabs / Shared::kSlabs;
  const uint32_t to = shared_address(shared.weights);
  const auto load = [&](int stage, int step) {
    const uint32_t full = shared_address(&shared.full[stage]);
    barrier_expect(full, bytes);
    bulk_load_once(to + stage * sizeof(shared.weights[0]), from + step * bytes, bytes, full);
  };
  const int early = min(steps, Shared::kStages + params.lead_bytes / bytes);
  Pace pace = Pace::staggered(params.period);
  bool begun = blockIdx.x >= params.early_blocks;
  int asked = 0;
#pragma unroll 1
  for (int step = 0; step < early; asked = ++step, pace.advance()) {
    while (!begun && pace.early()) {
      begun = barrier_test(shared_address(&shared.begun), 0);
      if (!begun) __nanosleep(100);
    }
    if (step < Shared::kStages) {
      load(step, step);
    } else if (begun) {
      break;
    } else {
      bulk_prefetch(from + step * bytes, bytes);
    }
  }
  wait_for_previous();
  // No sooner, since the next product may read the lists without waiting.
  if (!params.holds_next_back || asked == steps) allow_next();
  StageCursor<Shared::kStages> cursor;
#pragma unroll 1
  for (int step = Shared::kStages; step < steps; ++step, cursor.advance()) {
    cursor.wait(shared.empty);
    load(cursor.stage, step);
  }
  allow_next();
}

// By a warp, of which eight lanes copy a line.
template <typename Shared>
__device__ __forceinline__ void fetch_rows(const Product& p, Shared& shared, const Tile& tile) {
  constexpr int kEach = Shared::kRows / 4;
  constexpr int kRounds = ceil_div(Shared::kRows, kWarpSize);
  const int row = lane_id() / 8;
  const int piece = lane_id() % 8;
  if (p.listed() && !p.lists_settled) wait_for_previous();
  uint32_t found[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i)
    found[i] = p.input_piece(tile, min(kWarpSize * i + lane_id(), tile.rows - 1));
  uint32_t starts[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) starts[i] = __shfl_sync(kAllLanes, found[i / 8], 4 * i + row);
  const uint32_t to = shared_address(shared.x);
  const int end = 8 * p.weight.slabs;
  wait_for_previous();
  if (lane_id() == 0) barrier_arrive(shared_address(&shared.begun));

  StageCursor<Shared::kStages> cursor;
#pragma unroll 1
  for (int first = piece; first < end; first += 8 * Shared::kSlabs, cursor.advance()) {
    cursor.wait_until_free(shared.empty);
    const uint32_t lines = to + cursor.stage * sizeof(shared.x[0]);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (4 * i >= tile.rows) break;
      const uint4* from = static_cast<const uint4*>(p.x.data) + (starts[i] + first);
#pragma unroll
      for (int slab = 0; slab < Shared::kSlabs; ++slab) {
        if (4 * i + row < tile.rows) {
          copy_async(lines + slab * sizeof(shared.x[0][0]) + line_place(4 * i + row, piece),
                     from + 8 * slab, 8 * (first + 8 * slab) < p.weight.cols);
        }
      }
    }
    barrier_arrive_after_copies(cursor.of(shared.full));
  }
  commit_copies();
  wait_copies<0>();
}

template <bool kFP4, typename Shared>
__device__ __forceinline__ void multiply_panel(Shared& shared, int steps,
                                               float (&sums)[Shared::kRows / 2]) {
  pin_registers(sums);
#pragma unroll 1
  for (StageCursor<Shared::kStages> cursor; steps > 0; --steps, cursor.advance()) {
    cursor.wait(shared.full);
    uint32_t weights[Shared::kSlabs][4][4];
#pragma unroll
    for (int slab = 0; slab < Shared::kSlabs; ++slab) {
      expand_slab<kFP4>(shared.weights[cursor.stage] + slab * slab_bytes(kFP4), weights[slab]);
      start_slab(sums, weights[slab],
                 swizzled_operand(shared_address(shared.x[cursor.stage][slab])));
    }
    wgmma_wait<0>();
    // Every lane arrives. A __syncwarp() here compiles to nothing, and racecheck would miss it.
    cursor.arrive(shared.empty);
  }
  pin_registers(sums);
}

template <typename Shared>
__device__ __forceinline__ void consume(const Product& p, Shared& shared, const Tile& tile,
                                        int panel) {
  const bool fp4 = p.fp4(tile);
  const int steps = p.weight.slabs / Shared::kSlabs;
  wait_for_previous();
  shared.results.look_up(p, tile);
  float sums[Shared::kRows / 2] = {};
  if (fp4) {
    multiply_panel<true>(shared, steps, sums);
  } else {
    multiply_panel<false>(shared, steps, sums);
  }
  shared.results.put(p, sums, fp4 ? kFP4Factor : 1);
  sync_threads(1, kWarpgroupSize);
  shared.results.write(p, tile, panel);
}

#endif

template <typename Shared>
__global__ void __launch_bounds__(kThreads, Shared::kBlocks)
    mx_ring_kernel(const __grid_constant__ Params params) {
#if PLAIT_HOPPER
  extern __shared__ __align__(128) std::byte memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory + -shared_address(memory) % kSwizzleBytes);
  if (threadIdx.x < Shared::kStages) {
    barrier_init(shared_address(&shared.full[threadIdx.x]), kWarpSize + 1);
    barrier_init(shared_address(&shared.empty[threadIdx.x]), kWarpgroupSize);
    if (threadIdx.x == 0) barrier_init(shared_address(&shared.begun), 1);
    fence_async_proxy();
  }
  __syncthreads();
  const Product& p = params.product;
  const int index = blockIdx.x / p.weight.panels;
  const int panel = blockIdx.x % p.weight.panels;
  if (!p.foreseen(index)) wait_for_previous();
  const Tile tile = p.tile(index);
  if (tile.rows == 0) return;  // The first tile has rows, and waits.
  const int role = uniform_warp() - kWarpgroupSize / kWarpSize;
  if (role < 0) {
    consume(p, shared, tile, panel);
  } else if (role == 0) {
    fetch_rows(p, shared, tile);
  } else if (lane_id() == 0) {
    fetch_weights(params, shared, tile, panel);
  }
#endif
}

template <typename Shared>
void launch(Queue& queue, const Product& p) {
  const int blocks = p.tiles * p.weight.panels;
  // Before the lists are settled, only the shared expert is foreseen.
  const int foreseen =
      p.listed() && !p.lists_settled ? p.weight.panels * ceil_div(p.rows, p.tile_rows) : blocks;
  const int early = std::clamp(foreseen, 1, Shared::kBlocks * queue.sm_count());
  const int stage_bytes = Shared::kSlabs * slab_bytes(p.weight.fp4 && foreseen == blocks);
  queue.launch(
      mx_ring_kernel<Shared>,
      {.grid = dim3(blocks), .threads = kThreads, .shared_bytes = sizeof(Shared) + kSwizzleBytes},
      Params{p, early, kLeadBytes / early, early * stage_bytes / kMemoryBytesPerCycle,
             p.listed() || Shared::kBlocks == 1});
}

}  // namespace

// Blocks that start early crowd onto the multiprocessors that are free first. So a ring is made too
// large for more of them than an even share.
void multiply_ring(Queue& queue, const Product& product) {
  const int share = ceil_div(product.tiles * product.weight.panels, queue.sm_count());
  const bool alone = share == 1 && product.weight.slabs % 4 == 0;
  switch (product.tile_rows) {
    case 8:
      if (alone) return launch<Ring<8, 4, 6, 1>>(queue, product);
      return (share <= 4 ? launch<Ring<8, 2, 5, 4>> : launch<Ring<8, 2, 4, 5>>)(queue, product);
    case 16:
      return (alone ? launch<Ring<16, 4, 5, 1>> : launch<Ring<16, 2, 4, 4>>)(queue, product);
    case 32:
      return (alone ? launch<Ring<32, 4, 4, 1>> : launch<Ring<32, 2, 3, 4>>)(queue, product);
    default:
      return launch<Ring<64, 2, 3, 2>>(queue, product);
  }
}

}  // namespace plait::cuda::mx
