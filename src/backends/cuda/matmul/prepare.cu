#include <algorithm>

#include "backends/cuda/kernels.h"
#include "backends/cuda/matmul/prepare.h"
#include "backends/cuda/matmul/product.h"
#include "backends/cuda/matmul/quantize.cuh"
#include "backends/cuda/matmul/row_reader.cuh"

namespace plait::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kHeldSpans = 3;

struct PrepareParams {
  Rows rows;
  Activations bf16;
  Activations quantized;
  Coding coding;
  int32_t* cleared;
  int cleared_count;
  int rows_per_block;
};

template <bool kByRow>
__global__ void __launch_bounds__(kWarps* kWarpSize, 4)
    prepare_kernel(const __grid_constant__ PrepareParams p) {
  extern __shared__ float span_sums[];
  allow_next();
  const int first = blockIdx.x * p.rows_per_block;
  RowReader<kWarps, kHeldSpans> reader(p.rows, first, min(p.rows_per_block, p.rows.count - first));
  if (!p.rows.settled) wait_for_previous();
  reader.start();
  reader.read<kByRow>(span_sums, [&](int index, int col, uint4 values, float range) {
    const int row = first + index;
    if (p.bf16.data != nullptr && 2 * col < p.bf16.row_bytes) {
      std::byte* to = p.bf16.at(row, 2 * col);
      if (reinterpret_cast<uintptr_t>(to) % sizeof(values) == 0) {
        *reinterpret_cast<uint4*>(to) = values;
      } else {
        memcpy(to, &values, sizeof(values));
      }
    }
    if (const Activations& to = p.quantized; to.data != nullptr) {
      const Quantized quantized =
          kByRow ? quantize_by_row(values, range, p.coding) : quantize_groups(values);
      *reinterpret_cast<uint2*>(to.at(row, col)) = quantized.bytes;
      if (col % kScaleBlock == 0) {
        to.scales[int64_t{col / kScaleBlock} * to.scale_stride + row] = quantized.scale;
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
  // With fewer blocks, the next kernel finds more multiprocessors free, and starts fetching sooner.
  const int count = params.rows.count;
  const int turns = count > 8 * queue.sm_count() ? kHeldSpans : count > queue.sm_count() ? 1 : 0;
  params.rows_per_block = std::max(1, turns * kWarps / spans);
  queue.launch(params.coding.by_row ? prepare_kernel<true> : prepare_kernel<false>,
               {.grid = dim3(ceil_div(params.rows.count, params.rows_per_block)),
                .threads = kWarps * kWarpSize,
                .shared_bytes = 2 * sizeof(float) * params.rows_per_block * spans},
               params);
}

Activations take_rows(Scratch::Scope& scope, int rows, int row_bytes) {
  rows = round_up(rows, 8);  // So that each block starts a pattern of the swizzle.
  return {.data = scope.take_array<std::byte>(int64_t{rows} * row_bytes),
          .row_stride = kBlockBytes,
          .block_stride = int64_t{rows} * kBlockBytes,
          .row_bytes = row_bytes,
          .swizzled = true};
}

}  // namespace

Activations take_quantized_rows(Scratch::Scope& scope, int rows, int width) {
  Activations taken = take_rows(scope, rows, round_up(width, kSpanElements));
  taken.scale_stride = round_up(rows, 4);  // Bulk copies move 16 bytes at a time.
  taken.scales =
      scope.take_array<float>(int64_t{taken.scale_stride} * (taken.row_bytes / kScaleBlock));
  return taken;
}

Prepared prepare(Queue& queue, Scratch::Scope& scope, const Rows& rows,
                 std::span<const Matrix* const> weights, std::span<int32_t> cleared,
                 bool for_slim) {
  Prepared prepared;
  PrepareParams params{
      .rows = rows, .cleared = cleared.data(), .cleared_count = static_cast<int>(cleared.size())};
  if (rows.norm.weight == nullptr) {
    prepared.bf16 = Activations::of(
        {const_cast<uint16_t*>(rows.data), DType::kBF16, rows.count, rows.width, rows.stride});
  }
  for (const Matrix* weight : weights) {
    if (weight == nullptr || &prepared.for_weight(*weight) != &prepared.bf16) continue;
    if (const Coding coding = Coding::of(weight->shape); coding.bytes()) {
      prepared.quantized.emplace_back(coding, take_quantized_rows(scope, rows.count, rows.width));
    } else if (rows.norm.weight != nullptr && params.bf16.row_bytes == 0) {
      prepared.bf16 = params.bf16 =
          take_rows(scope, rows.count, round_up(2 * rows.width, kBlockBytes));
    } else if (for_slim && weight->shape.format == WeightFormat::kBF16 &&
               params.bf16.row_bytes == 0) {
      // Taken in any case, so that scratch does not shrink with more rows.
      const Activations copy =
          take_rows(scope, std::min(rows.count, kSlimRows), round_up(2 * rows.width, kBlockBytes));
      if (queue.hopper() && rows.count <= kSlimRows) prepared.bf16 = params.bf16 = copy;
    }
  }
  if (prepared.quantized.empty() && (params.bf16.row_bytes > 0 || !cleared.empty()))
    launch(queue, params);
  for (const auto& [coding, quantized] : prepared.quantized) {
    params.coding = coding;
    params.quantized = quantized;
    launch(queue, std::exchange(params, {.rows = rows}));
  }
  return prepared;
}

void rms_norm(Queue& queue, const RmsNormArgs& args) {
  launch(queue, {.rows = Rows::of(args.x, args.norm), .bf16 = Activations::of(args.out)});
}

}  // namespace plait::cuda
