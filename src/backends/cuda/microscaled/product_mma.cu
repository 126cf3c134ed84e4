// The microscaled product on every GPU. Hopper has its own, so no kernel overlaps this one.
// Work      A block of four warps for each panel and tile. A stage is two slabs.
// Order     That of product.h.
// Roofline  Memory. A block's share of it follows its bytes in flight, so FP8 and FP4 tiles that
//           have as many stages end together.
#include "backends/cuda/microscaled/panel.cuh"

namespace plait::cuda::mx {
namespace {

constexpr int kThreads = kWarpgroupSize;

template <int kRows>
struct Stage {
  std::byte x[2][kRows * kLineBytes];
  alignas(128) std::byte weights[2 * slab_bytes(false)];
};

template <bool kFP4>
__device__ __forceinline__ void fetch_weights(std::byte* to, const std::byte* panel, int step) {
  constexpr int kBytes = 2 * slab_bytes(kFP4);
  const int own = 16 * panel_thread();
#pragma unroll
  for (int at = 0; at < kBytes; at += 16 * kThreads) {
    if (at + own < kBytes)
      copy_async(shared_address(to) + at + own, panel + step * kBytes + at + own);
  }
}

// Sixteen threads copy a row's two lines.
template <int kRows>
class RowFetcher {
 public:
  __device__ RowFetcher(const Product& p, const Tile& tile)
      : x_(static_cast<const uint4*>(p.x.data)), rows_(tile.rows), pieces_(p.weight.cols / 8) {
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i)
      starts_[i] = row(i) < rows_ ? p.input_piece(tile, row(i)) : 0;
  }

  __device__ __forceinline__ void fetch(Stage<kRows>& stage, int step) const {
    const int own = panel_thread() % 16;
    const bool inside = 16 * step + own < pieces_;
    const uint4* from = x_ + (inside ? 16 * step + own : 0);
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
      if (row(i) < rows_)
        copy_async(shared_address(stage.x[own / 8]) + line_place(row(i), own % 8),
                   from + starts_[i], inside);
    }
  }

 private:
  __device__ static int row(int i) { return 8 * i + panel_thread() / 16; }

  const uint4* x_;
  int rows_;
  int pieces_;
  uint32_t starts_[kRows / 8];
};

template <bool kFP4, int kRows>
__device__ __forceinline__ void multiply_stage(const Stage<kRows>& stage,
                                               float (&sums)[kRows / 8][4]) {
#pragma unroll
  for (int slab = 0; slab < 2; ++slab) {
    uint32_t weights[4][4];
    expand_slab<kFP4>(stage.weights + slab * slab_bytes(kFP4), weights);
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      uint32_t x[kRows / 8][4];
      const uint32_t own =
          shared_address(stage.x[slab]) + line_place(lane_id() % 8, 4 * group + lane_id() / 8);
#pragma unroll
      for (int i = 0; i < kRows / 8; ++i) load_matrices(x[i], own + 8 * i * kLineBytes);
#pragma unroll
      for (int i = 0; i < kRows / 8; ++i) mma_bf16(sums[i], weights[2 * group], x[i][0], x[i][1]);
#pragma unroll
      for (int i = 0; i < kRows / 8; ++i)
        mma_bf16(sums[i], weights[2 * group + 1], x[i][2], x[i][3]);
    }
  }
}

template <bool kFP4, int kRows, int kStages>
__device__ __forceinline__ void run(const Product& p, const Tile& tile, int panel_index,
                                    Stage<kRows>* stages, Results<kRows>& results) {
  const std::byte* panel = p.panel(tile, panel_index);
  const int steps = p.weight.slabs / 2;
#pragma unroll 1
  for (int step = 0; step < min(steps, kStages - 1); ++step)
    fetch_weights<kFP4>(stages[step].weights, panel, step);
  const RowFetcher<kRows> rows(p, tile);
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) {
    if (step < steps) rows.fetch(stages[step], step);
    commit_copies();
  }
  results.look_up(p, tile);

  float sums[kRows / 8][4] = {};
#pragma unroll 1
  for (int step = 0, stage = 0, vacant = kStages - 1; step < steps; ++step) {
    wait_copies<kStages - 2>();
    __syncthreads();
    if (const int ahead = step + kStages - 1; ahead < steps) {
      fetch_weights<kFP4>(stages[vacant].weights, panel, ahead);
      rows.fetch(stages[vacant], ahead);
    }
    commit_copies();
    multiply_stage<kFP4>(stages[stage], sums);
    vacant = stage;
    stage = stage + 1 == kStages ? 0 : stage + 1;
  }
  results.put(p, reinterpret_cast<const float (&)[kRows / 2]>(sums), kFP4 ? kFP4Factor : 1);
  __syncthreads();
  results.write(p, tile, panel_index);
}

template <int kRows, int kStages>
struct Shared {
  Stage<kRows> stages[kStages];
  Results<kRows> results;
};

template <int kRows, int kStages>
__global__ void __launch_bounds__(kThreads, kRows == 8 ? 5 : 2)
    mx_mma_kernel(const __grid_constant__ Product p) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& [stages, results] = *reinterpret_cast<Shared<kRows, kStages>*>(memory);
  const Tile tile = p.tile(blockIdx.x / p.weight.panels);
  const int panel = blockIdx.x % p.weight.panels;
  if (tile.rows == 0) return;
  if (p.fp4(tile)) {
    run<true, kRows, kStages>(p, tile, panel, stages, results);
  } else {
    run<false, kRows, kStages>(p, tile, panel, stages, results);
  }
}

template <int kRows, int kStages>
void launch(Queue& queue, const Product& product) {
  static_assert(sizeof(Shared<kRows, kStages>) <= kPortableSharedBytes);
  const int blocks = product.tiles * product.weight.panels;
  queue.launch(
      mx_mma_kernel<kRows, kStages>,
      {.grid = dim3(blocks), .threads = kThreads, .shared_bytes = sizeof(Shared<kRows, kStages>)},
      product);
}

}  // namespace

void multiply_mma(Queue& queue, const Product& product) {
  const bool few = product.tiles * product.weight.panels <= queue.sm_count();
  switch (product.tile_rows) {
    case 8:
      return (few ? launch<8, 8> : launch<8, 4>)(queue, product);
    case 16:
      return launch<16, 5>(queue, product);
    case 32:
      return launch<32, 4>(queue, product);
    default:
      return launch<64, 3>(queue, product);
  }
}

}  // namespace plait::cuda::mx
