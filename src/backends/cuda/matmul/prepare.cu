#include <algorithm>

#include "backends/cuda/kernels.h"
#include "backends/cuda/matmul/prepare.h"
#include "backends/cuda/matmul/quantize.cuh"
#include "backends/cuda/matmul/row_reader.cuh"

namespace plait::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kHeldSpans = 3;

struct PrepareParams {
  Rows rows;
  Activations bf16;
  Activations fp8;
  int32_t* cleared;
  int cleared_count;
  int rows_per_block;
};

__global__ void __launch_bounds__(kWarps* kWarpSize, 4)
    prepare_kernel(const __grid_constant__ PrepareParams p) {
  extern __shared__ float span_sums[];
  allow_next();
  const int first = blockIdx.x * p.rows_per_block;
  RowReader<kWarps, kHeldSpans> reader(p.rows, first, min(p.rows_per_block, p.rows.count - first));
  if (!p.rows.settled) wait_for_previous();

  reader.read(span_sums, [&](int index, int col, uint4 values) {
    const int row = first + index;
    if (p.bf16.data != nullptr && 2 * col < p.bf16.row_bytes) {
      std::byte* to = p.bf16.at(row, 2 * col);
      if (reinterpret_cast<uintptr_t>(to) % sizeof(values) == 0) {
        *reinterpret_cast<uint4*>(to) = values;
      } else {
        memcpy(to, &values, sizeof(values));
      }
    }
    if (p.fp8.data != nullptr) {
      const Quantized quantized = quantize_groups(values);
      *reinterpret_cast<uint2*>(p.fp8.at(row, col)) = quantized.bytes;
      if (col % kScaleBlock == 0) {
        p.fp8.scales[int64_t{col / kScaleBlock} * p.fp8.scale_stride + row] = quantized.scale;
      }
    }
  });
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < p.cleared_count;
       i += gridDim.x * blockDim.x) {
    p.cleared[i] = 0;
  }
  wait_for_previous();
}

void launch(Queue& queue, PrepareParams params) {
  const int spans = params.rows.spans();
  const bool many = params.rows.count > 8 * queue.sm_count();
  params.rows_per_block = many ? std::max(1, kWarps * kHeldSpans / spans) : 1;
  queue.launch(prepare_kernel,
               {.grid = dim3(ceil_div(params.rows.count, params.rows_per_block)),
                .threads = kWarps * kWarpSize,
                .shared_bytes = sizeof(float) * params.rows_per_block * spans},
               params);
}

Activations take_rows(Scratch::Scope& scope, int rows, int row_bytes) {
  return {.data = scope.take_array<std::byte>(int64_t{rows} * row_bytes),
          .row_stride = kBlockBytes,
          .block_stride = int64_t{rows} * kBlockBytes,
          .row_bytes = row_bytes,
          .swizzled = true};
}

}  // namespace

Activations take_fp8_rows(Scratch::Scope& scope, int rows, int width) {
  Activations fp8 = take_rows(scope, rows, round_up(width, kSpanElements));
  fp8.scale_stride = round_up(rows, 4);  // Bulk copies move 16 bytes at a time.
  fp8.scales = scope.take_array<float>(int64_t{fp8.scale_stride} * (fp8.row_bytes / kScaleBlock));
  return fp8;
}

Prepared prepare(Queue& queue, Scratch::Scope& scope, const Rows& rows,
                 std::span<const Matrix* const> weights, std::span<int32_t> cleared) {
  const auto needs = [&](WeightFormat format) {
    return std::ranges::any_of(weights, [&](const Matrix* weight) {
      return weight != nullptr && weight->shape.format == format;
    });
  };
  PrepareParams params{
      .rows = rows, .cleared = cleared.data(), .cleared_count = static_cast<int>(cleared.size())};
  if (needs(WeightFormat::kFP8Block)) params.fp8 = take_fp8_rows(scope, rows.count, rows.width);
  Prepared prepared{.fp8 = params.fp8};
  if (rows.norm.weight == nullptr) {
    prepared.bf16 = Activations::of(
        {const_cast<uint16_t*>(rows.data), DType::kBF16, rows.count, rows.width, rows.stride});
  } else if (needs(WeightFormat::kBF16)) {
    prepared.bf16 = params.bf16 =
        take_rows(scope, rows.count, round_up(2 * rows.width, kBlockBytes));
  }
  if (params.bf16.data != nullptr || params.fp8.data != nullptr || !cleared.empty()) {
    launch(queue, params);
  }
  return prepared;
}

void rms_norm(Queue& queue, const RmsNormArgs& args) {
  launch(queue, {.rows = Rows::of(args.x, args.norm), .bf16 = Activations::of(args.out)});
}

}  // namespace plait::cuda
