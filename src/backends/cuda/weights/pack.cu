#include <cuda_fp16.h>

#include "backends/cuda/matmul/expand.cuh"
#include "backends/cuda/matmul/quantize.cuh"
#include "backends/cuda/weights/pack.h"
#include "ops/dummy.h"

namespace plait::cuda {
namespace {

using enum WeightFormat;

constexpr int kThreads = 256;

struct PackParams {
  PackedMatrix to;
  Plane plane;
  RowRange rows;
  int cols;
  int source_scale_cols;
  int thread_cols;   // Eight elements, or the columns of one stored scale.
  const void* from;  // Null for dummy weights.
  DType dtype;
  DummyWeights dummy;
  float dummy_scale;
};

__device__ float load_float(const PackParams& p, int64_t index) {
  if (p.dtype == DType::kF32) return static_cast<const float*>(p.from)[index];
  if (p.dtype == DType::kF16) return __half2float(static_cast<const __half*>(p.from)[index]);
  return bf16_low(static_cast<const uint16_t*>(p.from)[index]);
}

// `item` counts eights in the source, and `first` elements in the whole matrix.
__device__ void pack_elements(const PackParams& p, int64_t item, int64_t first, std::byte* to) {
  const WeightFormat format = p.to.pieces.format;
  const bool dummy = p.from == nullptr;
  if (p.to.pieces.nibbles()) {
    uint32_t nibbles = dummy ? 0 : static_cast<const uint32_t*>(p.from)[item];
    for (int i = 0; dummy && i < 8; ++i)
      nibbles |= dummy_nibble(format, p.dummy.seed, first + i) << 4 * i;
    *reinterpret_cast<uint32_t*>(to) =
        format == kInt4 ? spread_nibbles(nibbles) : spread_e2m1(nibbles);
    return;
  }
  float values[8];
  for (int i = 0; dummy && i < 8; ++i) values[i] = dummy_unit(p.dummy.seed, first + i);
  if (format != kBF16) {
    const uint2 bytes = !dummy               ? static_cast<const uint2*>(p.from)[item]
                        : format == kInt8Row ? pack_int8(values, 127, 0)
                                             : pack_e4m3(values, kE4M3Max);
    *reinterpret_cast<uint2*>(to) =
        p.to.expanded ? uint2{spread_bytes(bytes.x), spread_bytes(bytes.y)} : bytes;
  } else if (!dummy && p.dtype == DType::kBF16) {
    *reinterpret_cast<uint4*>(to) = static_cast<const uint4*>(p.from)[item];
  } else {
    for (int i = 0; i < 8; ++i)
      values[i] = dummy ? values[i] * p.dummy.limit : load_float(p, 8 * item + i);
    *reinterpret_cast<uint4*>(to) = pack_bf16(values);
  }
}

__device__ void pack_scale(const PackParams& p, int64_t source, std::byte* to) {
  constexpr int kE4M3One = 0x38;
  const bool dummy = p.from == nullptr;
  const auto byte_or = [&](int otherwise) {
    return dummy ? otherwise : static_cast<const uint8_t*>(p.from)[source];
  };
  if (p.plane == Plane::kZeros) {
    *reinterpret_cast<uint16_t*>(to + p.to.pieces.int4_scale_bytes()) =
        to_bf16(128.0F + byte_or(kInt4Zero));
  } else if (p.to.pieces.format == kInt4) {
    *reinterpret_cast<uint16_t*>(to) = to_bf16(dummy ? p.dummy_scale : load_float(p, source));
  } else if (p.to.pieces.format == kNVFP4) {
    *to = static_cast<std::byte>(byte_or(kE4M3One));
  } else {
    *to = static_cast<std::byte>(byte_or(__float_as_int(p.dummy_scale) >> 23) + kFP4ScaleExponent);
  }
}

__global__ void pack_kernel(const __grid_constant__ PackParams p) {
  const int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int items_per_row = ceil_div(p.cols, p.thread_cols);
  if (item >= p.rows.count * items_per_row) return;
  const int64_t flat_row = p.rows.first + item / items_per_row;
  const int section = flat_row / p.to.rows;
  const int row = flat_row % p.to.rows;
  const int col = item % items_per_row * p.thread_cols;
  if (p.plane == Plane::kElements) {
    return pack_elements(p, item, flat_row * p.cols + col, p.to.element(section, row, col));
  }
  const PieceFormat& pieces = p.to.pieces;
  const int place = shuffle_row(row);
  pack_scale(
      p, item / items_per_row * ceil_div(p.cols, p.source_scale_cols) + col / p.source_scale_cols,
      p.to.piece(section, place / kStripRows, col / pieces.cols()) +
          pieces.scale_offset(place % kStripRows, col % pieces.cols() / p.thread_cols));
}

// A thread for each row, padding included.
__global__ void sum_kernel(const __grid_constant__ PackedMatrix weight) {
  const int index = blockIdx.x * kScaleBlock + threadIdx.x;
  int sum = 0;
  for (int col = 0; col < weight.blocks * kBlockBytes; col += 8) {
    const int2 bytes = *reinterpret_cast<const int2*>(
        weight.element(index / weight.padded_rows, index % weight.padded_rows, col));
    sum = __dp4a(bytes.x, 0x01010101, __dp4a(bytes.y, 0x01010101, sum));
  }
  const_cast<int32_t*>(weight.row_offsets)[index] = weight.input.zero * sum;
}

// Other kernels read weights without waiting.
template <typename Params>
void launch_alone(Queue& queue, void (*kernel)(Params), const Launch& launch,
                  const Params& params) {
  queue.barrier();
  queue.launch_always(kernel, launch, params);
  queue.barrier();
}

void pack(Queue& queue, const Matrix& to, PackParams params) {
  params.to = PackedMatrix::of(to);
  params.cols = to.shape.cols;
  params.source_scale_cols = to.shape.scale_cols();
  params.thread_cols = params.plane == Plane::kElements ? 8 : params.to.pieces.scale_cols();
  const dim3 grid(
      ceil_div(params.rows.count * ceil_div(params.cols, params.thread_cols), kThreads));
  launch_alone(queue, pack_kernel, {.grid = grid, .threads = kThreads}, params);
}

}  // namespace

void pack_rows(Queue& queue, const Matrix& to, Plane plane, const RowRange& rows, const void* from,
               DType dtype) {
  pack(queue, to, {.plane = plane, .rows = rows, .from = from, .dtype = dtype});
}

void pack_dummy_rows(Queue& queue, const Matrix& to, Plane plane, const DummyWeights& dummy) {
  pack(queue, to,
       {.plane = plane,
        .rows = {.count = int64_t{to.shape.count} * to.shape.rows},
        .dummy = dummy,
        .dummy_scale = dummy_scale(to.shape.format, dummy.limit)});
}

void sum_rows(Queue& queue, const Matrix& matrix) {
  const PackedMatrix packed = PackedMatrix::of(matrix);
  launch_alone(queue, sum_kernel,
               {.grid = dim3(matrix.shape.sections() * packed.padded_rows / kScaleBlock),
                .threads = kScaleBlock},
               packed);
}

}  // namespace plait::cuda
