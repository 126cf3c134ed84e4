// The microscaled product on Hopper, for many rows.
// Work      Persistent blocks. One warpgroup gathers rows and copies weights, a slab to a stage.
//           Two others have two panels each, and expand one while the other is multiplied. A tile
//           takes the lowest of four heights that holds its rows.
// Order     That of product.h.
// Roofline  The BF16 tensor cores.
#include <algorithm>

#include "backends/cuda/microscaled/panel.cuh"

namespace plait::cuda::mx {
namespace {

constexpr int kStages = 4;
constexpr int kConsumers = 2;
constexpr int kThreads = (1 + kConsumers) * kWarpgroupSize;

struct Shared {
  std::byte x[kStages][kTallRows * kLineBytes];
  std::byte weights[kStages][kTallPanels][slab_bytes(false)];
  Results<kTallRows> results[kConsumers];
  uint64_t full[kStages];
  uint64_t empty[kStages];
};

#if PLAIT_HOPPER

// It runs on through all of a block's tiles.
using Cursor = StageCursor<kStages>;

// The block's shares, in turn.
struct Share {
  int index = blockIdx.x;
  Tile tile;
  int first_panel = 0;

  __device__ __forceinline__ bool next(const Product& p) {
    const int across = ceil_div(p.weight.panels, kTallPanels);
    if (index >= p.tiles * across) return false;
    tile = p.tile(index / across);
    first_panel = index % across * kTallPanels;
    index += gridDim.x;
    return tile.rows > 0;
  }
};

// A warp copies one panel, and eight threads a row.
__device__ __forceinline__ void produce(const Product& p, Shared& shared) {
  constexpr int kEach = kTallRows / 16;
  const int row = panel_thread() / 8;
  const int piece = panel_thread() % 8;
  Cursor cursor;
  for (Share share; share.next(p);) {
    const Tile& tile = share.tile;
    uint32_t starts[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      starts[i] = p.input_piece(tile, min(row + 16 * i, tile.rows - 1));
    const std::byte* weights =
        p.panel(tile, min(share.first_panel + warp_id(), p.weight.panels - 1));
    const int bytes = slab_bytes(p.fp4(tile));
#pragma unroll 1
    for (int slab = 0; slab < p.weight.slabs; ++slab, cursor.advance(), weights += bytes) {
      const int stage = cursor.stage;
      const uint32_t full = cursor.of(shared.full);
      cursor.wait_until_free(shared.empty);
      if (lane_id() == 0) {
        barrier_expect(full, bytes);
        bulk_load(shared_address(shared.weights[stage][warp_id()]), weights, bytes, full);
      }
      const bool inside = 8 * (8 * slab + piece) < p.weight.cols;
      const uint4* from = static_cast<const uint4*>(p.x.data) + (inside ? 8 * slab + piece : 0);
      const uint32_t to = shared_address(shared.x[stage]) + line_place(row, piece);
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (row + 16 * i < tile.rows)
          copy_async(to + 16 * i * kLineBytes, from + starts[i], inside);
      }
      barrier_arrive_after_copies(full);
    }
  }
  commit_copies();
  wait_copies<0>();
}

// No product runs on from one turn of the loop to the next. Its left operand would then count as
// live throughout the kernel, and ptxas would serialise all products for lack of registers.
template <bool kFP4, int kCount>
__device__ __forceinline__ void multiply_share(int slabs, Shared& shared, int consumer,
                                               Cursor& cursor, float (&sums)[2][kCount]) {
  uint32_t weights[2][4][4];
  const auto begin_slab = [&] {
    cursor.wait(shared.full);
    expand_slab<kFP4>(shared.weights[cursor.stage][2 * consumer], weights[0]);
  };
  begin_slab();
  pin_registers(sums[0]);
  pin_registers(sums[1]);
#pragma unroll 1
  for (int left = slabs; left > 0; --left) {
    const int stage = cursor.stage;
    const uint64_t x = swizzled_operand(shared_address(shared.x[stage]));
    start_slab(sums[0], weights[0], x);
    expand_slab<kFP4>(shared.weights[stage][2 * consumer + 1], weights[1]);
    start_slab(sums[1], weights[1], x);
    cursor.advance();
    wgmma_wait<1>();
    if (left > 1) begin_slab();
    wgmma_wait<0>();
    barrier_arrive(shared_address(&shared.empty[stage]));
  }
  pin_registers(sums[0]);
  pin_registers(sums[1]);
}

template <int kRows>
__device__ __forceinline__ void consume_share(const Product& p, Shared& shared, int consumer,
                                              Cursor& cursor, const Share& share) {
  Results<kTallRows>& results = shared.results[consumer];
  const bool fp4 = p.fp4(share.tile);
  results.look_up(p, share.tile);
  float sums[2][kRows / 2] = {};
  if (fp4) {
    multiply_share<true>(p.weight.slabs, shared, consumer, cursor, sums);
  } else {
    multiply_share<false>(p.weight.slabs, shared, consumer, cursor, sums);
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    results.put(p, sums[i], fp4 ? kFP4Factor : 1);
    sync_threads(1 + consumer, kWarpgroupSize);
    results.write(p, share.tile, share.first_panel + 2 * consumer + i);
    sync_threads(1 + consumer, kWarpgroupSize);
  }
}

__device__ __forceinline__ void consume(const Product& p, Shared& shared, int consumer) {
  Cursor cursor;
  for (Share share; share.next(p);) {
    if (share.tile.rows <= 64) {
      consume_share<64>(p, shared, consumer, cursor, share);
    } else if (share.tile.rows <= 128) {
      consume_share<128>(p, shared, consumer, cursor, share);
    } else if (share.tile.rows <= 144) {
      consume_share<144>(p, shared, consumer, cursor, share);
    } else {
      consume_share<kTallRows>(p, shared, consumer, cursor, share);
    }
  }
}

#endif

__global__ void __launch_bounds__(kThreads, 1) mx_wgmma_kernel(const __grid_constant__ Product p) {
#if PLAIT_HOPPER
  extern __shared__ std::byte memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory + -shared_address(memory) % kSwizzleBytes);
  if (threadIdx.x < kStages) {
    barrier_init(shared_address(&shared.full[threadIdx.x]), kWarpgroupSize + kTallPanels);
    barrier_init(shared_address(&shared.empty[threadIdx.x]), kWarpgroupSize * kConsumers);
    fence_async_proxy();
  }
  __syncthreads();
  wait_for_previous();
  allow_next();
  const int role = uniform_warpgroup();
  if (role == 0) {
    shrink_registers<56>();
    produce(p, shared);
  } else {
    grow_registers<224>();
    consume(p, shared, role - 1);
  }
#endif
}

}  // namespace

void multiply_wgmma(Queue& queue, const Product& product) {
  const int shares = product.tiles * ceil_div(product.weight.panels, kTallPanels);
  queue.launch(mx_wgmma_kernel,
               {.grid = dim3(std::min(shares, queue.sm_count())),
                .threads = kThreads,
                .shared_bytes = sizeof(Shared) + kSwizzleBytes},
               product);
}

}  // namespace plait::cuda::mx
