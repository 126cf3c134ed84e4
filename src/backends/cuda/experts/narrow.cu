#include "backends/cuda/experts/narrow.h"
#include "backends/cuda/experts/top_k.cuh"
#include "backends/cuda/experts/variants.h"
#include "backends/cuda/matmul/narrow.h"
#include "backends/cuda/matmul/strips.cuh"

namespace plait::cuda {
namespace {

// Rows do not share an expert's weights here, and beyond this many that costs too much.
constexpr int kMaxRows = 6;
constexpr int kMaxSlots = kStripThreads / kStripRows;
// Pairs of gate and up strips in a block.
constexpr int kFewUnits = 4;
constexpr int kMaxUnits = 6;
// What memory can move between the end of a layer's input projection and the start of its router.
constexpr int kPrefetchBytes = 10 << 20;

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
  int slot_blocks;
  int blocks_per_line;  // A line is a row's slot for gate and up, and a row for down.
  int blocks;           // That have work.
  Bank bank;
  ExpertRange held;
  Rows out;  // x, or in its place MoeArgs::part.
};

// The router holds this kernel back until x is final.
template <Family kFamily>
__global__ void __launch_bounds__(kStripThreads, 4)
    gate_up_kernel(const __grid_constant__ ExpertsParams p) {
#if PLAIT_HOPPER
  if (blockIdx.x >= p.blocks) return keep_place();
  const int line = blockIdx.x / p.blocks_per_line;
  const int slot = line % p.slots;
  const int row = line / p.slots;
  const bool routed = slot < p.routing.top_k;
  const PackedMatrix& weight = routed ? p.bank.routed : p.bank.shared;
  const int first_unit = blockIdx.x % p.blocks_per_line * p.units_per_block;
  const int strips = 2 * min(p.units_per_block, strip_count(weight.rows) - first_unit);
  int expert = 0;
  const auto piece_at = [&](int strip, int block) {
    return Piece::of<kFamily>(weight, 2 * expert + (strip & 1), first_unit + (strip >> 1), block);
  };
  StripStream<kFamily, 1> stream(p.bank.layout, weight, strips);
  RowReader<kStripWarps, 1> reader(p.x, row, 1);
  reader.start();
  stream.read_lines(reader);
  if (!routed) stream.start(piece_at, true);

  wait_for_previous();
  allow_next();  // No sooner, since the next kernel reads the logits without waiting.
  if (routed) {
    if (threadIdx.x < kWarpSize) {
      const int chosen = choose_expert(p.logits + row * p.logits_stride, p.routing, slot);
      if (threadIdx.x == 0) stream.control().experts[0] = chosen;
    }
    __syncthreads();
    if (!p.held.holds(stream.control().experts[0])) return;
    expert = stream.control().experts[0] - p.held.first;
    stream.start(piece_at, true);
  }

  // Gate and up lie in the two halves of a warp.
  const int strip = threadIdx.x / kStripRows;
  const int stored = threadIdx.x % kStripRows;
  const int col = shuffle_row((first_unit + strip / 2) * kStripRows + stored);
  const RowFactor factor = stream.factor(weight, 2 * expert + strip % 2, strip < strips ? col : -1);
  stream.multiply(0, piece_at);
  if (strip >= strips) return;
  const float sum = stream.sum(0, strip, stored, 0, weight.blocks, factor);
  const float value = silu(sum) * __shfl_down_sync(kAllLanes, sum, kStripRows);
  if (strip % 2 == 1 || col >= weight.rows) return;
  const_cast<uint16_t*>(p.inner.data)[line * p.inner.stride + col] = to_bf16(value);
#endif
}

// The blocks that each slot takes of the down kernel's joined strip: whole spans, at the least.
int slot_blocks(const PackedMatrix& down) {
  const int multiple = !down.expanded ? 4 : down.pieces.nibbles() ? 1 : 2;
  return round_up(down.blocks, multiple);
}

// A block joins the same strip of every slot's expert into one long strip.
template <Family kFamily>
__global__ void __launch_bounds__(kStripThreads, 4)
    down_kernel(const __grid_constant__ ExpertsParams p) {
#if PLAIT_HOPPER
  allow_next();
  if (blockIdx.x >= p.blocks) return wait_for_previous();
  const int row = blockIdx.x / p.blocks_per_line;
  const int strip = blockIdx.x % p.blocks_per_line;
  const int thread = threadIdx.x;
  const unsigned joined = p.slot_blocks;
  StripStream<kFamily, 1> stream(p.bank.layout, p.bank.routed, 1);
  StripLayout::Control& control = stream.control();
  if (thread < kWarpSize) {
    const Choice choice = choose_experts(p.logits + row * p.logits_stride, p.routing);
    if (thread < kMaxSlots) {
      control.experts[thread] = choice.expert;
      control.expert_weights[thread] = choice.weight;
    }
  }
  __syncthreads();
  const auto weight_of = [&](int slot) -> auto& {
    return slot < p.routing.top_k ? p.bank.routed : p.bank.shared;
  };
  const auto section_of = [&](int slot) {
    return slot < p.routing.top_k ? control.experts[slot] - p.held.first : 0;
  };
  const auto present = [&](int slot) {
    return slot < p.routing.top_k ? p.held.holds(control.experts[slot]) : slot < p.slots;
  };
  const auto piece_at = [&](int, unsigned block) {
    const int slot = block / joined;
    if (!present(slot)) return Piece{};
    return Piece::of<kFamily>(weight_of(slot), section_of(slot), strip, block % joined);
  };
  stream.start(piece_at);
  RowReader<kStripWarps, 3, false> reader(p.inner, row * p.slots, p.slots);

  // Half a warp for each of the strip's rows, and a lane of it for each slot.
  const int stored = thread / kMaxSlots;
  const int slot = thread % kMaxSlots;
  const int col = shuffle_row(strip * kStripRows + stored);
  const bool stores = slot == 0 && col < p.x.width;
  uint16_t* residual = const_cast<uint16_t*>(p.out.data) + row * p.out.stride + col;
  const RowFactor factor =
      stream.factor(weight_of(slot), section_of(slot), present(slot) ? col : -1);
  stream.fill_and_wait();
  reader.start();
  const uint16_t old = stores && p.out.data == p.x.data ? __ldcg(residual) : 0;
  if (strip == 0 && thread < p.routing.top_k) {
    p.ids[row * p.ids_stride + thread] = control.experts[thread];
  }
  stream.read_lines(reader, joined, [&](int slot) { return weight_of(slot).input; });
  stream.multiply(0, piece_at);

  float y = 0;
  if (present(slot))
    y = round_bf16(stream.sum(0, 0, stored, slot * joined, p.bank.routed.blocks, factor));
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kMaxSlots; ++i) {
    const float value = __shfl_sync(kAllLanes, y, i, kMaxSlots);
    sum = i < p.slots ? fmaf(control.expert_weights[i], value, sum) : sum;
  }
  if (stores) *residual = to_bf16(sum + bf16_low(old));
#endif
}

// Both kernels take all their strips in one round.
std::optional<Bank> bank_of(const Queue& queue, const Matrix& routed, const Matrix* shared,
                            int blocks, int strips) {
  const PackedMatrix packed = PackedMatrix::of(routed);
  const auto layout = StripLayout::fit(
      queue, {.weight = packed, .blocks = blocks, .strips = strips, .together = strips});
  if (!layout) return std::nullopt;
  return Bank{packed, shared != nullptr ? PackedMatrix::of(*shared) : packed, *layout};
}

}  // namespace

bool moe_narrow(Queue& queue, const MoeArgs& args) {
  const int rows = args.x.rows;
  const int slots = args.routing.slots();
  const Prefetch prefetch = queue.lookahead().at_router(*args.router, kPrefetchBytes);
  if (!queue.hopper() || queue.scratch().measuring() || rows > kMaxRows || slots > kMaxSlots ||
      !is_plain(args.routed) || !is_plain(args.shared) ||
      !shared_is_like_routed(args.routed, args.shared)) {
    return false;
  }
  const int width = args.routed.down->shape.cols;
  const int units = strip_count(width);
  // A block for each multiprocessor if that is enough, and otherwise no more than run at once.
  const auto units_within = [&](int blocks, int lines) {
    return ceil_div(units, std::max(1, blocks / lines));
  };
  int units_per_block = units_within(queue.sm_count(), rows * args.routing.top_k);
  if (units_per_block > kFewUnits) {
    units_per_block = std::min(kMaxUnits, units_within(2 * queue.sm_count(), rows * slots));
  }
  const auto gate_up = bank_of(queue, *args.routed.gate_up, args.shared.gate_up,
                               PackedMatrix::of(*args.routed.gate_up).blocks, 2 * units_per_block);
  const auto down = bank_of(queue, *args.routed.down, args.shared.down,
                            slots * slot_blocks(PackedMatrix::of(*args.routed.down)), 1);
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
                       .units_per_block = units_per_block,
                       .slot_blocks = slot_blocks(down->routed),
                       .held = args.routed.held(),
                       .out = Rows::of(args.part.empty() ? args.x : args.part)};
  if (!multiply_narrow(queue, params.x, {&router, 1}, {.holds_next = true, .prefetch = prefetch}))
    return false;

  const auto launch = [&](auto kernel, int lines, int blocks_per_line, const Bank& bank) {
    params.blocks_per_line = blocks_per_line;
    params.blocks = lines * blocks_per_line;
    params.bank = bank;
    queue.launch(kernel, StripLayout::launch(queue, params.blocks, bank.layout.bytes), params);
  };
  with_family(gate_up->routed.family(), [&](auto family) {
    launch(gate_up_kernel<family>, rows * slots, ceil_div(units, units_per_block), *gate_up);
  });
  with_family(down->routed.family(), [&](auto family) {
    launch(down_kernel<family>, rows, strip_count(args.x.cols), *down);
  });
  return true;
}

}  // namespace plait::cuda
