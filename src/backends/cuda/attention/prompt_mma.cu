// Attention for prompt rows on compute capability 8.0 and up. Contract: ops/attention.h.
// Work      One block for 64 queries of one KV head (prompt.cuh), one warp for 16. A page's values
//           load while its scores are made, and the next page's keys while its outputs are.
// Order     Pages ascend; dimensions and tokens ascend in steps of 16.
// Roofline  Bound by the tensor cores and by ldmatrix, as every warp reads every tile.
// Measure   op_bench --portable attention
#include "backends/cuda/attention/prompt.cuh"

namespace plait::cuda::attn {
namespace {

constexpr int kQueries = 64;
constexpr int kThreads = kQueries / kWarpQueries * kWarpSize;
constexpr int kTiles = 3;  // Queries, keys and values.
static_assert(kTiles * Tile<256>::kBytes <= kPortableSharedBytes);

template <int kDim>
__device__ void start_tile(uint32_t to, const std::byte* from) {
#pragma unroll
  for (int i = 0; i < Tile<kDim>::kBytes; i += kThreads * kPieceBytes) {
    const int offset = i + threadIdx.x * kPieceBytes;
    copy_async(to + offset, from + offset);
  }
  commit_copies();
}

template <int kCount>
__device__ auto columns(float (&accumulators)[kCount], int piece) -> float (&)[4] {
  return reinterpret_cast<float (&)[4]>(accumulators[4 * piece]);
}

template <int kDim>
__global__ void __launch_bounds__(kThreads, 2) prompt_mma_kernel(const __grid_constant__ Params p) {
  using T = Tile<kDim>;
  using Warp = PromptWarp<kDim, kQueries>;
  extern __shared__ __align__(128) std::byte prompt_mma_memory[];
  allow_next();
  const PromptBlock<kQueries> block(p, blockIdx.x, gridDim.x);
  if (!block.holds(0)) return;
  const int lane = threadIdx.x % kWarpSize;
  const int warp_index = threadIdx.x / kWarpSize;
  const uint32_t queries = shared_address(prompt_mma_memory);
  const uint32_t keys = queries + T::kBytes;
  const uint32_t values = keys + T::kBytes;
  const int pages = block.pages();

  const std::byte* source = block.keys<kDim>(p, 0);
  wait_for_previous();
  start_tile<kDim>(keys, source);
  Warp warp(p, block, warp_index);
  warp.prepare_queries(prompt_mma_memory);

  // The row and piece that a lane names to ldmatrix, within 16 rows by 16 dimensions.
  const int row_first[2] = {lane % 16, lane / 16};
  const int piece_first[2] = {lane / 16 * 8 + lane % 8, lane / 8 % 2};
  typename Warp::Outputs outputs = {};
  for (int page = 0; page < pages; ++page) {
    wait_copies<0>();
    __syncthreads();
    start_tile<kDim>(values, source + T::kBytes);
    if (page + 1 < pages) source = block.keys<kDim>(p, page + 1);

    typename Warp::Scores scores = {};
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      uint32_t q[4];
      load_matrices(q, queries + warp_index * 2 * T::kGroupBytes +
                           T::offset(row_first[0], 2 * step + row_first[1]));
#pragma unroll
      for (int n = 0; n < kPageTokens / 16; ++n) {
        uint32_t k[4];
        load_matrices(k, keys + n * 2 * T::kGroupBytes +
                             T::offset(piece_first[0], 2 * step + piece_first[1]));
        mma_bf16(columns(scores, 2 * n), q, k[0], k[1]);
        mma_bf16(columns(scores, 2 * n + 1), q, k[2], k[3]);
      }
    }
    warp.softmax(scores, page);
    warp.rescale(outputs);
    typename Warp::Probabilities probabilities;
    Warp::pack(scores, probabilities);

    wait_copies<0>();
    __syncthreads();
    if (page + 1 < pages) start_tile<kDim>(keys, source);
#pragma unroll
    for (int step = 0; step < kPageTokens / 16; ++step) {
#pragma unroll
      for (int n = 0; n < kDim / 16; ++n) {
        uint32_t v[4];
        load_matrices_transposed(
            v, values + step * 2 * T::kGroupBytes + T::offset(row_first[0], 2 * n + row_first[1]));
        mma_bf16(columns(outputs, 2 * n), probabilities[step], v[0], v[1]);
        mma_bf16(columns(outputs, 2 * n + 1), probabilities[step], v[2], v[3]);
      }
    }
  }
  warp.finish(outputs);
}

}  // namespace

void attend_prompts_mma(Queue& queue, const Params& params) {
  const int dim = params.head_dim;
  const size_t tile_bytes =
      for_head_dim(dim, Tile<64>::kBytes, Tile<128>::kBytes, Tile<256>::kBytes);
  queue.launch(
      for_head_dim(dim, prompt_mma_kernel<64>, prompt_mma_kernel<128>, prompt_mma_kernel<256>),
      {.grid = dim3(prompt_blocks<kQueries>(params)),
       .threads = kThreads,
       .shared_bytes = kTiles * tile_bytes},
      params);
}

}  // namespace plait::cuda::attn
