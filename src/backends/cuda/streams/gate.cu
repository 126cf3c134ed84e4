// gate_streams: a block for each stream of each row.
#include "backends/cuda/kernels.h"
#include "backends/cuda/ptx/vectors.cuh"

namespace plait::cuda {
namespace {

constexpr int kThreads = 320;

__global__ void __launch_bounds__(kThreads)
    gate_kernel(const __grid_constant__ GateStreamsArgs args) {
  __shared__ float sums[3][kThreads / kWarpSize];
  const int row = blockIdx.x / kStreams;
  const int width = args.streams.cols / kStreams;
  const int first = blockIdx.x % kStreams * width;
  allow_next();
  wait_for_previous();
  float x[8];
  float other[8];
  float product = 0;
  float x_squares = 0;
  float key_squares = 0;
#pragma unroll 2
  for (int col = first + 8 * threadIdx.x; col < first + width; col += 8 * kThreads) {
    float weights[8];
    load_values(args.weights + col, weights);
    unpack_bf16(piece_of(args.streams, row, col), x);
    unpack_bf16(piece_of(args.kv, row, col), other);
    x_squares = sum_of_squares(x, x_squares);
    key_squares = sum_of_squares(other, key_squares);
#pragma unroll
    for (int i = 0; i < 8; ++i) product = fmaf(x[i] * weights[i], other[i], product);
  }
  float z = block_sum(product, sums[0]) / sqrtf(static_cast<float>(width));
  z *= inverse_rms(block_sum(x_squares, sums[1]), width, args.epsilon);
  z *= inverse_rms(block_sum(key_squares, sums[2]), width, args.epsilon);
  const float gate = sigmoid(copysignf(sqrtf(fmaxf(fabsf(z), 1e-6F)), z));
#pragma unroll 2
  for (int col = 8 * threadIdx.x; col < width; col += 8 * kThreads) {
    unpack_bf16(piece_of(args.streams, row, first + col), x);
    unpack_bf16(piece_of(args.kv, row, kStreams * width + col), other);
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = fmaf(gate, other[i], x[i]);
    piece_of(args.streams, row, first + col) = pack_bf16(x);
  }
}

}  // namespace

void gate_streams(Queue& queue, const GateStreamsArgs& args) {
  queue.launch(gate_kernel, {.grid = dim3(kStreams * args.streams.rows), .threads = kThreads},
               args);
}

}  // namespace plait::cuda
