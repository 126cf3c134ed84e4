#include "backends/cuda/experts/narrow.h"
#include "backends/cuda/experts/top_k.cuh"
#include "backends/cuda/matmul/narrow.h"
#include "backends/cuda/matmul/strips.cuh"

namespace plait::cuda {
namespace {

// Rows do not share an expert's weights here, and beyond this many that costs too much.
constexpr int kMaxRows = 6;
constexpr int kMaxUnits = 4;  // Pairs of gate and up strips in a block.

struct Bank {
  PackedMatrix routed;
  PackedMatrix shared;
  StripLayout layout;
};

struct ExpertsParams {
  Rows x;
  Rows inner;  // [rows · slots, I]
  const float* logits;
  int32_t* ids;
  int64_t logits_stride;
  int64_t ids_stride;
  Routing routing;
  int slots;
  int units_per_block;
  Bank bank;
};

// Grid: units, slots, rows.
__global__ void __launch_bounds__(kStripThreads, 2)
    gate_up_kernel(const __grid_constant__ ExpertsParams p) {
#if PLAIT_HOPPER
  const int slot = blockIdx.y;
  const int row = blockIdx.z;
  const bool routed = slot < p.routing.top_k;
  const PackedMatrix& weight = routed ? p.bank.routed : p.bank.shared;
  const int first_unit = blockIdx.x * p.units_per_block;
  const int units = min(p.units_per_block, strip_count(weight.rows) - first_unit);
  int expert = 0;
  const auto strip_at = [&](int i) {
    return Strip::of(weight, 2 * expert + i % 2, first_unit + i / 2);
  };
  StripStream stream(p.bank.layout, weight.fp8, 2 * units);
  if (!routed) stream.start(strip_at);
  const RowReader<kStripWarps, 1> reader(p.x, row, 1);

  wait_for_previous();
  allow_next();  // No sooner, since the next kernel reads the logits without waiting.
  if (routed) {
    if (threadIdx.x < kWarpSize) {
      const int chosen = choose_expert(p.logits + row * p.logits_stride, p.routing, slot);
      if (threadIdx.x == 0) stream.control().experts[0] = chosen;
    }
    __syncthreads();
    expert = stream.control().experts[0];
    stream.start(strip_at);
  }
  stream.read_lines(reader);
  stream.multiply<false>(0, 2 * units, 1, strip_at);

  const int unit = threadIdx.x / kStripRows;
  const int stored = threadIdx.x % kStripRows;
  const int col = shuffle_row(first_unit * kStripRows + threadIdx.x);
  if (unit >= units || col >= weight.rows) return;
  const float value = silu(stream.sum(2 * unit, stored)) * stream.sum(2 * unit + 1, stored);
  const_cast<uint16_t*>(p.inner.data)[(row * p.slots + slot) * p.inner.stride + col] =
      to_bf16(value);
#endif
}

// Grid: strips, rows. A block takes the same strip of every slot's expert.
__global__ void __launch_bounds__(kStripThreads, 2)
    down_kernel(const __grid_constant__ ExpertsParams p) {
#if PLAIT_HOPPER
  allow_next();
  const int row = blockIdx.y;
  const int thread = threadIdx.x;
  StripStream stream(p.bank.layout, p.bank.routed.fp8, p.slots);
  StripLayout::Control& control = stream.control();
  if (thread < kWarpSize) {
    const Choice choice = choose_experts(p.logits + row * p.logits_stride, p.routing);
    control.experts[thread] = choice.expert;
    control.expert_weights[thread] = choice.weight;
  }
  __syncthreads();
  const auto strip_at = [&](int slot) {
    return slot < p.routing.top_k ? Strip::of(p.bank.routed, control.experts[slot], blockIdx.x)
                                  : Strip::of(p.bank.shared, 0, blockIdx.x);
  };
  stream.start(strip_at);
  const RowReader<kStripWarps, 2> reader(p.inner, row * p.slots, p.slots);

  // Half a warp for each of the strip's rows, and a lane of it for each slot.
  const int stored = thread / 16;
  const int slot = thread % 16;
  const int col = shuffle_row(blockIdx.x * kStripRows + stored);
  const bool stores = stored < kStripRows && slot == 0 && col < p.x.width;
  uint16_t* residual = const_cast<uint16_t*>(p.x.data) + row * p.x.stride + col;
  wait_for_previous();
  const uint16_t old = stores ? __ldcg(residual) : 0;
  stream.read_lines(reader);
  stream.multiply<true>(0, p.slots, 1, strip_at);

  if (blockIdx.x == 0 && thread < p.routing.top_k)
    p.ids[row * p.ids_stride + thread] = control.experts[thread];
  if (stored >= kStripRows) return;
  const float y = slot < p.slots ? round_bf16(stream.sum(slot, stored)) : 0;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float value = __shfl_sync(kAllLanes, y, i, 16);
    sum = i < p.slots ? fmaf(control.expert_weights[i], value, sum) : sum;
  }
  if (stores) *residual = to_bf16(sum + bf16_low(old));
#endif
}

std::optional<Bank> bank_of(const Queue& queue, const Matrix& routed, const Matrix* shared,
                            int strips, int lines) {
  const PackedMatrix packed = PackedMatrix::of(routed);
  const auto layout = StripLayout::fit(queue, packed.blocks, strips, lines, strips);
  if (!layout) return std::nullopt;
  return Bank{packed, shared != nullptr ? PackedMatrix::of(*shared) : packed, *layout};
}

}  // namespace

bool moe_narrow(Queue& queue, const MoeArgs& args) {
  const int rows = args.x.rows;
  const int slots = args.routing.slots();
  if (!queue.hopper() || rows > kMaxRows || slots > 16 ||
      !shared_is_like_routed(args.routed, args.shared)) {
    return false;
  }
  const int width = args.routed.down->shape.cols;
  const int units = strip_count(width);
  const int units_per_block = std::min(
      kMaxUnits, ceil_div(units, std::max(1, queue.sm_count() / std::max(1, rows * slots))));
  const auto gate_up =
      bank_of(queue, *args.routed.gate_up, args.shared.gate_up, 2 * units_per_block, 1);
  const auto down = bank_of(queue, *args.routed.down, args.shared.down, slots, slots);
  if (!gate_up || !down) return false;

  auto scope = queue.scratch().scope();
  const Projection router{.weight = args.router,
                          .out = scope.take(rows, args.routing.logits(), DType::kF32)};
  ExpertsParams params{.x = Rows::of(args.x, args.norm),
                       .inner = Rows::of(scope.take(rows * slots, width)),
                       .logits = router.out.row<float>(),
                       .ids = args.ids.row<int32_t>(),
                       .logits_stride = router.out.stride,
                       .ids_stride = args.ids.stride,
                       .routing = args.routing,
                       .slots = slots,
                       .units_per_block = units_per_block};
  if (!multiply_narrow(queue, params.x, {&router, 1}, false)) return false;

  const auto launch = [&](auto kernel, dim3 grid, const Bank& bank) {
    params.bank = bank;
    queue.launch(kernel,
                 {.grid = grid,
                  .threads = kStripThreads,
                  .shared_bytes = static_cast<size_t>(bank.layout.bytes)},
                 params);
  };
  launch(gate_up_kernel, dim3(ceil_div(units, units_per_block), slots, rows), *gate_up);
  launch(down_kernel, dim3(strip_count(args.x.cols), rows), *down);
  return true;
}

}  // namespace plait::cuda
