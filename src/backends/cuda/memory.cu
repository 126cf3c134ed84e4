#include <algorithm>

#include "backends/cuda/memory.h"
#include "backends/cuda/ptx/common.cuh"
#include "base/portable.h"

namespace plait::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kReadsPerThread = 8;

struct CopyParams {
  uint32_t* to;
  const uint32_t* from;
  size_t words;
};

__global__ void copy_kernel(CopyParams p) {
  const size_t i = size_t{blockIdx.x} * kThreads + threadIdx.x;
  wait_for_previous();
  if (i < p.words) p.to[i] = __ldcv(p.from + i);
}

constexpr int kBlocksPerLaunch = 256;

struct BlockParams {
  uint4* to;
  const uint4* from;
  size_t pieces;  // In a block.
  BlockCopy blocks[kBlocksPerLaunch];
};

__global__ void copy_blocks_kernel(const __grid_constant__ BlockParams p) {
  const BlockCopy block = p.blocks[blockIdx.y];
  const size_t first = size_t{blockIdx.x} * kThreads * kReadsPerThread + threadIdx.x;
  wait_for_previous();
  uint4 pieces[kReadsPerThread];
#pragma unroll
  for (int i = 0; i < kReadsPerThread; ++i) {
    pieces[i] = __ldcs(p.from + block.from * p.pieces + min(first + i * kThreads, p.pieces - 1));
  }
#pragma unroll
  for (int i = 0; i < kReadsPerThread; ++i) {
    const size_t piece = first + i * kThreads;
    if (piece < p.pieces) p.to[block.to * p.pieces + piece] = pieces[i];
  }
}

struct ReadParams {
  uint4* pieces;
  size_t count;
};

__global__ void read_kernel(ReadParams p) {
  wait_for_previous();
  uint32_t any = 0;
  const size_t first = size_t{blockIdx.x} * kThreads * kReadsPerThread + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kReadsPerThread; ++i) {
    const uint4 piece = __ldcs(p.pieces + min(first + i * kThreads, p.count - 1));
    any |= piece.x | piece.y | piece.z | piece.w;
  }
  if (any == 0) p.pieces->x = 0;  // Keeps the loads alive.
}

}  // namespace

void copy_words(Queue& queue, void* to, const void* from, size_t bytes) {
  const CopyParams params{static_cast<uint32_t*>(to), static_cast<const uint32_t*>(from),
                          bytes / 4};
  queue.launch_always(
      copy_kernel, {.grid = dim3(ceil_div(params.words, kThreads)), .threads = kThreads}, params);
}

void copy_blocks(Queue& queue, const BlockCopies& copies) {
  BlockParams params{static_cast<uint4*>(copies.to), static_cast<const uint4*>(copies.from),
                     copies.block_bytes / sizeof(uint4)};
  for (size_t first = 0; first < copies.blocks.size(); first += kBlocksPerLaunch) {
    const size_t count = std::min<size_t>(kBlocksPerLaunch, copies.blocks.size() - first);
    std::copy_n(&copies.blocks[first], count, params.blocks);
    const dim3 grid(ceil_div(params.pieces, kThreads * kReadsPerThread), count);
    queue.launch_always(copy_blocks_kernel, {.grid = grid, .threads = kThreads}, params);
  }
}

void read_through(Queue& queue, void* buffer, size_t bytes) {
  const ReadParams params{static_cast<uint4*>(buffer), bytes / sizeof(uint4)};
  const dim3 grid(ceil_div(params.count, kThreads * kReadsPerThread));
  queue.launch_always(read_kernel, {.grid = grid, .threads = kThreads}, params);
}

}  // namespace plait::cuda
