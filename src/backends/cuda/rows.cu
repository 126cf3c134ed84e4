// Ops that move whole rows: a block for each row, and 16 bytes at a time.
#include "backends/cuda/kernels.h"
#include "backends/cuda/ptx/common.cuh"
#include "backends/cuda/weights/packed.h"

namespace plait::cuda {
namespace {

constexpr int kThreads = 256;

struct RowsOut {
  uint16_t* data;
  int64_t stride;
  int width;

  explicit RowsOut(const Tensor& out)
      : data(out.row<uint16_t>()), stride(out.stride), width(out.cols) {
    PLAIT_CHECK(width % 8 == 0);
  }

  __device__ void store(int col, uint4 piece) const {
    uint16_t* to = data + blockIdx.x * stride + col;
    if (reinterpret_cast<uintptr_t>(to) % sizeof(piece) == 0) {
      *reinterpret_cast<uint4*>(to) = piece;
    } else {
      memcpy(to, &piece, sizeof(piece));
    }
  }
};

struct EmbedParams {
  const RowInfo* rows;
  PackedMatrix table;
  RowsOut out;
  int first_token;
};

__global__ void embed_kernel(EmbedParams p) {
  allow_next();
  const int token = p.rows[blockIdx.x].token - p.first_token;
  const bool held = token >= 0 && token < p.table.rows;
  wait_for_previous();
  for (int col = 8 * threadIdx.x; col < p.out.width; col += 8 * kThreads) {
    p.out.store(col,
                held ? *reinterpret_cast<const uint4*>(p.table.element(0, token, col)) : uint4{});
  }
}

struct GatherParams {
  const uint16_t* x;
  int64_t stride;
  const int32_t* rows;
  RowsOut out;
};

__global__ void gather_kernel(GatherParams p) {
  allow_next();
  wait_for_previous();
  const uint16_t* from = p.x + (p.rows != nullptr ? p.rows[blockIdx.x] : blockIdx.x) * p.stride;
  for (int col = 8 * threadIdx.x; col < p.out.width; col += 8 * kThreads) {
    p.out.store(col, *reinterpret_cast<const uint4*>(from + col));
  }
}

}  // namespace

void embed(Queue& queue, const EmbedArgs& args) {
  PLAIT_CHECK(args.table->shape.format == WeightFormat::kBF16);
  queue.launch(embed_kernel, {.grid = dim3(args.out.rows), .threads = kThreads},
               EmbedParams{args.batch->rows, PackedMatrix::of(*args.table), RowsOut(args.out),
                           args.first_token});
}

void gather_rows(Queue& queue, const GatherRowsArgs& args) {
  queue.launch(gather_kernel, {.grid = dim3(args.out.rows), .threads = kThreads},
               GatherParams{args.x.row<uint16_t>(), args.x.stride, args.rows, RowsOut(args.out)});
}

}  // namespace plait::cuda
