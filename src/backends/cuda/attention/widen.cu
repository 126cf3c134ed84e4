// Copies the FP8 pages of some prompts to scratch as BF16 tiles, for the prompt kernels to read.
// They would otherwise widen each page once for every block of queries, with no cycles to spare.
// Work      One block for each (page, KV head), one thread for each piece that it writes.
// Roofline  Each byte is read once, and two are written.
#include "backends/cuda/attention/fp8.cuh"

namespace plait::cuda::attn {
namespace {

constexpr int kThreads = 256;

template <int kDim>
__global__ void __launch_bounds__(kThreads) widen_kernel(const __grid_constant__ Params p) {
  using From = Fp8Tile<kDim>;
  using To = Tile<kDim>;
  constexpr int kRounds = To::kBytes / kPieceBytes / kThreads;
  allow_next();
  const SeqInfo* seq = p.seqs + p.step.generating_seqs;
  int index = blockIdx.x;
  for (; index >= pages_of(*seq); ++seq) index -= pages_of(*seq);
  const int tokens = seq->start + seq->rows - index * kPageTokens;
  const std::byte* from = From::keys(p, seq->slot, index, blockIdx.y);
  std::byte* to = p.widened + (int64_t{blockIdx.x} * p.kv_heads + blockIdx.y) * 2 * To::kBytes;
  const int piece = threadIdx.x % To::kPieces;
  const int half = piece % 2;
  const auto token = [](int round) -> int {
    return (round * kThreads + threadIdx.x) / To::kPieces;
  };

  wait_for_previous();
  uint2 keys[kRounds] = {};
  uint4 values[kRounds] = {};
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    if (token(i) >= tokens) continue;
    const std::byte* source = from + From::offset(token(i), piece / 2);
    keys[i] = reinterpret_cast<const uint2*>(source)[half];
    values[i] = *reinterpret_cast<const uint4*>(source + From::kBytes);
  }
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    std::byte* target = to + To::offset(token(i), piece);
    const uint2 k = keys[i];
    const uint4 v = values[i];
    *reinterpret_cast<uint4*>(target) = {widen_pair(k.x, 0), widen_pair(k.x, 1), widen_pair(k.y, 0),
                                         widen_pair(k.y, 1)};
    *reinterpret_cast<uint4*>(target + To::kBytes) = {widen_pair(v.x, half), widen_pair(v.y, half),
                                                      widen_pair(v.z, half), widen_pair(v.w, half)};
  }
}

}  // namespace

void widen_pages(Queue& queue, const Params& params, int pages) {
  queue.launch(
      for_head_dim(params.head_dim, widen_kernel<64>, widen_kernel<128>, widen_kernel<256>),
      {.grid = dim3(pages, params.kv_heads), .threads = kThreads}, params);
}

}  // namespace plait::cuda::attn
