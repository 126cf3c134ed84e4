// Finishes the units that generating.cu left in pieces, and zeroes padding rows.
// Work   One block for each (row, unit, head), one thread for each pair of outputs. A block works
//        out from the rows' lengths whether it is needed, and most of a large batch's leave at
//        once.
// Order  See segments.cuh.
#include "backends/cuda/attention/segments.cuh"

namespace plait::cuda::attn {
namespace {

constexpr int kMaxThreads = 128;
constexpr int kFoldsPerBranch = 8;

__global__ void __launch_bounds__(kMaxThreads)
    merge_kernel(const __grid_constant__ GeneratingParams p) {
  allow_next();
  const int lane = threadIdx.x % kWarpSize;
  const int head_index = blockIdx.x;
  const int unit = blockIdx.y;
  const int row = p.first_row + blockIdx.z;
  const int head = p.head(unit, head_index);
  if (head < 0) return;

  int pages_before = 0;
  int pages_in_all = 0;
#pragma unroll
  for (int i = 0; i < kLaunchRows / kWarpSize; ++i) {
    const int other = i * kWarpSize + lane;
    const int pages = other < p.rows ? Sight::of(p.op, p.op.rows[p.first_row + other]).pages() : 0;
    pages_in_all += pages;
    if (other < blockIdx.z) pages_before += pages;
  }
  const Segments segments(Sight::of(p.op, p.op.rows[row]).pages());
  const int start =
      __reduce_add_sync(kAllLanes, pages_before) * p.units_per_row() + unit * segments.pages;
  const int share_pages =
      p.share_pages(__reduce_add_sync(kAllLanes, pages_in_all) * p.units_per_row());
  const int share = start / share_pages;
  const int folded = segments.before((share + 1) * share_pages - start);
  const int count = segments.before(segments.pages);
  const bool padding = segments.pages == 0;
  const bool finished = !padding && folded == count;

  const int dim = value_dim(threadIdx.x / 4, threadIdx.x % 4);
  uint16_t* out = p.op.out[row] + head * p.op.head_dim + dim;
  // One block that waits is enough to keep the queue in order.
  if (finished && head_index + unit + blockIdx.z > 0) return;
  const float value_scale = p.op.value_scale(p.kv_head(unit));
  wait_for_previous();
  if (padding) store_pair(out, 0);
  if (padding || finished) return;

  uint32_t gates = 0;
  if (p.op.gated) {
    gates = *reinterpret_cast<const uint32_t*>(p.op.q[row] + (2 * head + 1) * p.op.head_dim + dim);
  }
  Partial<1> total = Partial<1>::empty();
  for (int first = folded - 1; first < count; first += kWarpSize) {
    // A warp's worth of segments is in flight at once, so a short row costs one trip to L2.
    const Partial<1> none = Partial<1>::empty();
    const int index = p.partial(share, first, head_index);
    const int left = count - first;
    float2 stats = {none.max, none.sum};
    if (lane < left) stats = __ldcg(p.partial_stats + index + lane * kUnitHeads);
    const float2* from = p.partial_outs + index * blockDim.x + threadIdx.x;
    float2 outs[kWarpSize];
#pragma unroll
    for (int i = 0; i < kWarpSize; ++i) {
      outs[i] = i < left ? __ldcg(from + i * kUnitHeads * blockDim.x) : none.out[0];
    }
#pragma unroll
    for (int i = 0; i < kWarpSize; ++i) {
      if (i % kFoldsPerBranch == 0 && i >= left) break;
      total.fold({.max = __shfl_sync(kAllLanes, stats.x, i),
                  .sum = __shfl_sync(kAllLanes, stats.y, i),
                  .out = {outs[i]}});
    }
  }
  store_pair(out, total.finish(0, value_scale, p.op.gated, gates));
}

}  // namespace

void merge_segments(Queue& queue, const GeneratingParams& params) {
  queue.launch(merge_kernel,
               {.grid = dim3(kUnitHeads, params.units_per_row(), params.rows),
                .threads = params.op.head_dim / 2},
               params);
}

}  // namespace plait::cuda::attn
