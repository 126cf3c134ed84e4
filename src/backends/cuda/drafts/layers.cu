// The drafters' small ops on rows. Contract: ops/draft_layers.h.
#include "backends/cuda/kernels.h"
#include "backends/cuda/ptx/common.cuh"

namespace plait::cuda {
namespace {

constexpr int kThreads = 256;

template <typename T>
__device__ T* row_of(const Tensor& tensor, int row) {
  return static_cast<T*>(tensor.data) + row * tensor.stride;
}

// An op's arguments, with the batch that they point to.
template <typename Args>
struct WithBatch {
  Args args;
  Batch batch;
};

// By a block. Zeroes if there is no source.
__device__ void copy_row(uint16_t* to, const uint16_t* from, int width) {
  for (int piece = threadIdx.x; piece < width / 8; piece += kThreads) {
    reinterpret_cast<uint4*>(to)[piece] =
        from != nullptr ? __ldcg(reinterpret_cast<const uint4*>(from) + piece) : uint4{};
  }
}

// A replay may take the entry that its first row reads, so its rows are kept by a second launch.
template <bool kShifts, bool kKeeps>
__global__ void shift_kernel(const __grid_constant__ WithBatch<ShiftRowsArgs> p) {
  allow_next();
  const ShiftRowsArgs& args = p.args;
  const int row = blockIdx.x;
  const RowInfo info = p.batch.rows[row];
  const SeqInfo seq = p.batch.seqs[info.seq];
  const uint16_t* from = info.position == 0 ? nullptr
                         : info.position == seq.start
                             ? args.entry(p.batch.slots, info.slot, info.position - 1)
                             : row_of<uint16_t>(args.x, row - 1);
  const bool keeps = kKeeps && info.slot != kPaddingSlot && args.keeps(seq, info.position);
  uint16_t* kept = keeps ? args.entry(p.batch.slots, info.slot, info.position) : nullptr;
  wait_for_previous();
  if (kShifts) copy_row(row_of<uint16_t>(args.out, row), from, args.shape.width);
  if (keeps) copy_row(kept, row_of<uint16_t>(args.x, row), args.shape.width);
}

__global__ void block_conv_kernel(const __grid_constant__ WithBatch<BlockConvArgs> p) {
  allow_next();
  const BlockConvArgs& args = p.args;
  const int row = blockIdx.x;
  const int c = blockIdx.y * kThreads + threadIdx.x;
  const RowInfo info = p.batch.rows[row];
  const int before = info.slot == kPaddingSlot ? 0 : row - p.batch.seqs[info.seq].first_row;
  wait_for_previous();
  if (c >= args.x.cols) return;
  float sum = 0;
  for (int j = 0; j < min(args.taps, before + 1); ++j) {
    const int at = j * args.x.cols + c;
    sum += (args.base[at] + bf16_low(row_of<uint16_t>(args.delta, row)[at / args.group])) *
           bf16_low(row_of<uint16_t>(args.x, row - j)[c]);
  }
  uint16_t& out = row_of<uint16_t>(args.out, row)[c];
  out = to_bf16(args.accumulate ? bf16_low(out) + sum : sum);
}

__global__ void spread_kernel(const __grid_constant__ SpreadLogitsArgs args) {
  allow_next();
  const int token = blockIdx.y * kThreads + threadIdx.x;
  const int source = token < args.out.cols ? args.sources[token] : -1;
  wait_for_previous();
  if (token >= args.out.cols) return;
  row_of<float>(args.out, blockIdx.x)[token] =
      source < 0 ? -INFINITY : row_of<float>(args.x, blockIdx.x)[source];
}

__global__ void add_kernel(const __grid_constant__ AddLogitsArgs args) {
  allow_next();
  wait_for_previous();
  const int token = blockIdx.y * kThreads + threadIdx.x;
  if (token < args.out.cols)
    row_of<float>(args.out, blockIdx.x)[token] += row_of<float>(args.x, blockIdx.x)[token];
}

Launch by_element(const Tensor& out) {
  return {.grid = dim3(out.rows, ceil_div(out.cols, kThreads)), .threads = kThreads};
}

}  // namespace

void shift_rows(Queue& queue, const ShiftRowsArgs& args) {
  const Launch launch{.grid = dim3(args.out.rows), .threads = kThreads};
  const WithBatch<ShiftRowsArgs> params{args, *args.batch};
  const bool apart = args.x.empty() || args.batch->shape.replays();
  queue.launch(apart ? shift_kernel<true, false> : shift_kernel<true, true>, launch, params);
  if (apart && !args.x.empty()) queue.launch(shift_kernel<false, true>, launch, params);
}

void block_conv(Queue& queue, const BlockConvArgs& args) {
  queue.launch(block_conv_kernel, by_element(args.out),
               WithBatch<BlockConvArgs>{args, *args.batch});
}

void spread_logits(Queue& queue, const SpreadLogitsArgs& args) {
  queue.launch(spread_kernel, by_element(args.out), args);
}

void add_logits(Queue& queue, const AddLogitsArgs& args) {
  queue.launch(add_kernel, by_element(args.out), args);
}

}  // namespace plait::cuda
