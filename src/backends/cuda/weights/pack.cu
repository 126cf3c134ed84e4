#include <cuda_fp16.h>

#include "backends/cuda/matmul/quantize.cuh"
#include "backends/cuda/weights/pack.h"
#include "ops/dummy.h"

namespace plait::cuda {
namespace {

constexpr int kThreads = 256;

struct PackParams {
  PackedMatrix to;
  RowRange rows;
  const void* from;  // Null for dummy weights.
  DType dtype;
  DummyWeights dummy;
};

__device__ uint4 load_as_bf16(const PackParams& p, int64_t piece) {
  if (p.dtype == DType::kBF16) return static_cast<const uint4*>(p.from)[piece];
  float values[8];
  for (int i = 0; i < 8; ++i) {
    values[i] = p.dtype == DType::kF32
                    ? static_cast<const float*>(p.from)[8 * piece + i]
                    : __half2float(static_cast<const __half*>(p.from)[8 * piece + i]);
  }
  return pack_bf16(values);
}

// A thread for every eight elements.
__global__ void pack_kernel(const __grid_constant__ PackParams p) {
  const int64_t piece = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int pieces_per_row = p.rows.cols / 8;
  if (piece >= p.rows.count * pieces_per_row) return;
  const int64_t row = p.rows.first + piece / pieces_per_row;
  const int col = piece % pieces_per_row * 8;
  std::byte* to = p.to.element(row / p.to.rows, row % p.to.rows, col);

  float units[8];
  if (p.from == nullptr) {
    const float limit = p.to.fp8 ? kE4M3Max : p.dummy.limit;
    for (int i = 0; i < 8; ++i) {
      units[i] = dummy_unit(p.dummy.seed, row * p.rows.cols + col + i) * limit;
    }
  }
  if (p.to.fp8) {
    *reinterpret_cast<uint2*>(to) =
        p.from != nullptr ? static_cast<const uint2*>(p.from)[piece] : pack_e4m3(units, 1);
  } else {
    *reinterpret_cast<uint4*>(to) = p.from != nullptr ? load_as_bf16(p, piece) : pack_bf16(units);
  }
}

void launch(Queue& queue, const PackParams& params) {
  const dim3 grid(ceil_div(params.rows.count * (params.rows.cols / 8), kThreads));
  // Other kernels read weights without waiting.
  queue.barrier();
  queue.launch_always(pack_kernel, {.grid = grid, .threads = kThreads}, params);
  queue.barrier();
}

}  // namespace

void pack_rows(Queue& queue, const PackedMatrix& to, const RowRange& rows, const void* from,
               DType dtype) {
  launch(queue, {.to = to, .rows = rows, .from = from, .dtype = dtype});
}

void pack_dummy_rows(Queue& queue, const PackedMatrix& to, const RowRange& rows,
                     const DummyWeights& dummy) {
  launch(queue, {.to = to, .rows = rows, .dummy = dummy});
}

}  // namespace plait::cuda
