// mx_norm: a block for each row.
#include "backends/cuda/kernels.h"
#include "backends/cuda/ptx/vectors.cuh"

namespace plait::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    mx_norm_kernel(const __grid_constant__ MxNormArgs args) {
  __shared__ float sums[kThreads / kWarpSize];
  const int row = blockIdx.x;
  const int width = args.x.cols;
  const int own = 8 * static_cast<int>(threadIdx.x);
  float weights[8];
  float values[8];
  allow_next();
  load_values(args.norm.weight + min(own, width - 8), weights);
  wait_for_previous();
  float squares = 0;
  for (int col = own; col < width; col += 8 * kThreads) {
    unpack_bf16(piece_of(args.x, row, col), values);
    squares = sum_of_squares(values, squares);
  }
  const float factor = inverse_rms(block_sum(squares, sums), width, args.norm.epsilon);
  for (int col = own; col - 8 * lane_id() < width; col += 8 * kThreads) {
    if (col > own) load_values(args.norm.weight + min(col, width - 8), weights);
    unpack_bf16(piece_of(args.x, row, min(col, width - 8)), values);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = values[i] * factor * weights[i];
    const uint4 piece = round_piece(values, args.rounds);
    if (col < width) piece_of(args.out, row, col) = piece;
  }
}

}  // namespace

void mx_norm(Queue& queue, const MxNormArgs& args) {
  queue.launch(mx_norm_kernel, {.grid = dim3(args.x.rows), .threads = kThreads}, args);
}

}  // namespace plait::cuda
