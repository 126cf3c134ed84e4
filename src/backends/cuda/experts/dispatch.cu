#include <algorithm>

#include "backends/cuda/experts/dispatch.h"
#include "backends/cuda/experts/top_k.cuh"
#include "backends/cuda/ptx/vectors.cuh"

namespace plait::cuda {
namespace {

constexpr int kThreads = 128;

struct DispatchParams {
  const float* logits;
  int32_t* ids;
  float* weights;
  int64_t logits_stride;
  int64_t ids_stride;
  int64_t weights_stride;
  int rows;
  int slots;
  Routing routing;
  ExpertLists lists;
  ExpertRange held;
};

// A warp for each row.
__global__ void __launch_bounds__(kThreads)
    dispatch_kernel(const __grid_constant__ DispatchParams p) {
  allow_next();
  wait_for_previous();
  const int row = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize;
  const int slot = threadIdx.x % kWarpSize;
  if (row >= p.rows) return;
  const bool routed = slot < p.routing.top_k;

  int expert = 0;
  if (p.logits != nullptr) {
    const Choice choice = choose_experts(p.logits + row * p.logits_stride, p.routing);
    expert = choice.expert;
    if (routed) p.ids[row * p.ids_stride + slot] = expert;
    if (slot < p.slots) p.weights[row * p.weights_stride + slot] = choice.weight;
  } else if (routed) {
    expert = p.ids[row * p.ids_stride + slot];
  }

  if (p.lists.counts == nullptr || slot >= p.slots) return;
  if (routed && !p.held.holds(expert)) return;
  expert = routed ? expert - p.held.first : p.held.count;
  int32_t* count = p.lists.counts + expert * kCounterStride;
  // A row's place in a list varies from run to run, and has no bearing on its bits.
  const int place = routed ? atomicAdd(count, 1) : row;
  if (!routed && row == 0) *count = p.rows;
  p.lists.rows[int64_t{expert} * p.lists.capacity + place] = row * p.slots + slot;
}

struct CombineParams {
  const uint16_t* y;
  const float* weights;
  uint16_t* residual;
  int64_t y_stride;
  int64_t weights_stride;
  int64_t residual_stride;
  int width;
  int slots;
  Tensor ids;
  ExpertRange held;
  bool accumulate;
};

__global__ void __launch_bounds__(kThreads)
    combine_kernel(const __grid_constant__ CombineParams p) {
  constexpr int kTogether = 9;  // Slots whose loads are in flight at once.
  allow_next();
  wait_for_previous();
  const int64_t row = blockIdx.x;
  const int col = (blockIdx.y * kThreads + threadIdx.x) * 8;
  if (col >= p.width) return;
  auto* residual = reinterpret_cast<uint4*>(p.residual + row * p.residual_stride + col);
  const uint4 old = p.accumulate ? *residual : uint4{};

  float sums[8] = {};
  float values[8];
  for (int first = 0; first < p.slots; first += kTogether) {
    uint4 y[kTogether];
    float weights[kTogether];
    bool present[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const int slot = min(first + i, p.slots - 1);
      y[i] =
          __ldcs(reinterpret_cast<const uint4*>(p.y + (row * p.slots + slot) * p.y_stride + col));
      weights[i] = p.weights == nullptr ? 1 : p.weights[row * p.weights_stride + slot];
      present[i] = first + i < p.slots &&
                   (slot >= p.ids.cols || p.held.holds(*element_of<int32_t>(p.ids, row, slot)));
    }
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      unpack_bf16(y[i], values);
#pragma unroll
      for (int j = 0; j < 8; ++j)
        sums[j] = present[i] ? fmaf(weights[i], values[j], sums[j]) : sums[j];
    }
  }
  unpack_bf16(old, values);
#pragma unroll
  for (int j = 0; j < 8; ++j) sums[j] += values[j];
  *residual = pack_bf16(sums);
}

}  // namespace

void dispatch(Queue& queue, const RouteArgs& args, const ExpertLists& lists, int first) {
  const DispatchParams params{.logits = args.logits.row<float>(),
                              .ids = args.ids.row<int32_t>(),
                              .weights = args.weights.row<float>(),
                              .logits_stride = args.logits.stride,
                              .ids_stride = args.ids.stride,
                              .weights_stride = args.weights.stride,
                              .rows = args.ids.rows,
                              .slots = args.routing.slots(),
                              .routing = args.routing,
                              .lists = lists,
                              .held = {first, lists.experts}};
  queue.launch(dispatch_kernel,
               {.grid = dim3(ceil_div(params.rows, kThreads / kWarpSize)), .threads = kThreads},
               params);
}

void add_slots(Queue& queue, const Tensor& y, const ExpertsArgs& args) {
  const Tensor weights = args.weight_on_input ? Tensor{} : args.weights;
  const Tensor& residual = args.residual;
  PLAIT_CHECK(Output::of(residual).aligned);
  const CombineParams params{.y = y.row<uint16_t>(),
                             .weights = weights.row<float>(),
                             .residual = residual.row<uint16_t>(),
                             .y_stride = y.stride,
                             .weights_stride = weights.stride,
                             .residual_stride = residual.stride,
                             .width = residual.cols,
                             .slots = y.rows / std::max(residual.rows, 1),
                             .ids = args.ids,
                             .held = args.routed.held(),
                             .accumulate = args.accumulate};
  const dim3 grid(residual.rows, ceil_div(residual.cols, 8 * kThreads));
  queue.launch(combine_kernel, {.grid = grid, .threads = kThreads}, params);
}

}  // namespace plait::cuda
