// The op of ops/digest.h: a block for each item.
#include "backends/cuda/kernels.h"
#include "backends/cuda/ptx/common.cuh"

namespace plait::cuda {
namespace {

constexpr int kThreads = 1024;

// The result is that of the first lane.
__device__ DigestSum join_lanes(DigestSum sum) {
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    const auto other = [&](auto value) { return __shfl_xor_sync(kAllLanes, value, distance); };
    sum.join({other(sum.hash), other(sum.squares), other(sum.sketch), other(sum.least),
              other(sum.greatest), other(sum.non_finite)});
  }
  return sum;
}

__global__ void __launch_bounds__(kThreads) digest_kernel(const __grid_constant__ DigestArgs args) {
  __shared__ alignas(DigestSum) std::byte memory[kThreads / kWarpSize * sizeof(DigestSum)];
  auto* by_warp = reinterpret_cast<DigestSum*>(memory);
  allow_next();
  wait_for_previous();
  const int position = args.position(blockIdx.x);
  DigestSum sum;
  if (position != kNoPosition) sum = args.sum(blockIdx.x, position, threadIdx.x, blockDim.x);
  sum = join_lanes(sum);
  if (threadIdx.x % kWarpSize == 0) by_warp[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  sum = join_lanes(threadIdx.x < blockDim.x / kWarpSize ? by_warp[threadIdx.x] : DigestSum());
  if (threadIdx.x == 0) args.out[blockIdx.x] = sum.finish(position);
}

}  // namespace

void digest(Queue& queue, const DigestArgs& args) {
  const bool long_items = int64_t{args.units} * args.x.cols > 16 * kThreads;
  queue.launch(digest_kernel,
               {.grid = dim3(args.x.rows), .threads = long_items ? kThreads : kThreads / 8}, args);
}

}  // namespace plait::cuda
