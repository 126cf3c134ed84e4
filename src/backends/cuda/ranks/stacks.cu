// The ops on stacks of ops/collectives.h. A thread has 16 bytes of a row, or 4 if that must be.
#include "backends/cuda/kernels.h"
#include "backends/cuda/ptx/vectors.cuh"

namespace plait::cuda {
namespace {

constexpr int kThreads = 128;

// In bytes.
struct Side {
  std::byte* data;
  int64_t row_step;
  int64_t part_step;

  explicit Side(const Stack& stack)
      : data(stack.first.row<std::byte>()),
        row_step(stack.first.stride * size_of(stack.first.dtype)),
        part_step(stack.step_bytes) {}

  uint64_t alignment() const { return reinterpret_cast<uintptr_t>(data) | row_step | part_step; }
  __device__ std::byte* own_row() const {
    return data + blockIdx.x * row_step + blockIdx.z * part_step;
  }
};

struct CopyParams {
  Side from;
  Side to;
  int bytes;
  int last_bytes;
};

template <typename Word>
__global__ void copy_stack_kernel(const __grid_constant__ CopyParams p) {
  allow_next();
  wait_for_previous();
  const int at = (blockIdx.y * kThreads + threadIdx.x) * sizeof(Word);
  if (at >= (blockIdx.z + 1 == gridDim.z ? p.last_bytes : p.bytes)) return;
  *reinterpret_cast<Word*>(p.to.own_row() + at) = *reinterpret_cast<Word*>(p.from.own_row() + at);
}

__global__ void sum_stack_kernel(const __grid_constant__ SumStackArgs args) {
  allow_next();
  wait_for_previous();
  const int col = 8 * (blockIdx.y * kThreads + threadIdx.x);
  if (col >= args.out.cols) return;
  float sums[8];
  unpack_bf16(piece_of(args.parts[0], blockIdx.x, col), sums);
#pragma unroll 4
  for (int i = 1; i < args.parts.count + args.accumulate; ++i) {
    float values[8];
    unpack_bf16(piece_of(i < args.parts.count ? args.parts[i] : args.out, blockIdx.x, col), values);
#pragma unroll
    for (int c = 0; c < 8; ++c) sums[c] += values[c];
  }
  piece_of(args.out, blockIdx.x, col) = pack_bf16(sums);
}

__global__ void merge_stack_kernel(const __grid_constant__ MergeStackArgs args) {
  allow_next();
  wait_for_previous();
  const int row = blockIdx.x;
  const int own = 8 * (blockIdx.y * kThreads + threadIdx.x);
  const int col = min(own, args.out.cols - 8);  // Spare lanes still join the shuffles.
  const int dim = args.out.cols / args.log_masses.first.cols;
  const int head = col / dim;
  const auto log_mass = [&](int i) { return *element_of<float>(args.log_masses[i], row, head); };
  float peak = -INFINITY;
  for (int i = 0; i < args.parts.count; ++i) peak = fmaxf(peak, log_mass(i));
  float sums[8] = {};
  float values[8];
  float total = 0;
  for (int i = 0; i < args.parts.count; ++i) {
    if (log_mass(i) == -INFINITY) continue;
    const float mass = expf(log_mass(i) - peak);
    total += mass;
    unpack_bf16(piece_of(args.parts[i], row, col), values);
#pragma unroll
    for (int c = 0; c < 8; ++c) sums[c] = fmaf(mass, values[c], sums[c]);
  }
#pragma unroll
  for (float& sum : sums) sum /= fmaxf(total, 1);
  if (args.gated_q.cols > 0) {
    unpack_bf16(piece_of(args.gated_q, row, col + (head + 1) * dim), values);
#pragma unroll
    for (int c = 0; c < 8; ++c) sums[c] *= sigmoid(values[c]);
  }
  const uint4 piece = round_piece(sums, args.rounds);
  if (own == col) piece_of(args.out, row, col) = piece;
}

Launch by_piece(const Tensor& out) {
  return {.grid = dim3(out.rows, ceil_div(out.cols, 8 * kThreads)), .threads = kThreads};
}

}  // namespace

void copy_stack(Queue& queue, const CopyStackArgs& args) {
  const auto size = static_cast<int>(size_of(args.to.first.dtype));
  const CopyParams p{Side(args.from), Side(args.to), args.to.first.cols * size,
                     args.last_cols * size};
  const bool wide = (p.from.alignment() | p.to.alignment() | p.bytes | p.last_bytes) % 16 == 0;
  const dim3 grid(args.to.first.rows, ceil_div(p.bytes, (wide ? 16 : 4) * kThreads), args.to.count);
  queue.launch(wide ? copy_stack_kernel<uint4> : copy_stack_kernel<uint32_t>,
               {.grid = grid, .threads = kThreads}, p);
}

void sum_stack(Queue& queue, const SumStackArgs& args) {
  queue.launch(sum_stack_kernel, by_piece(args.out), args);
}

void merge_stack(Queue& queue, const MergeStackArgs& args) {
  queue.launch(merge_stack_kernel, by_piece(args.out), args);
}

}  // namespace plait::cuda
