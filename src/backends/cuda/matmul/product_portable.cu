// The tiled product on mma.sync, for compute capability 8.0 and up. Not all of those have FP8
// tensor cores, so FP8 operands are widened to F16, which is exact.
#include <algorithm>
#include <array>

#include "backends/cuda/matmul/epilogue.cuh"

namespace plait::cuda {
namespace {

constexpr int kRows = kPortableTile.rows;
constexpr int kHalf = kPortableTile.half;
constexpr int kThreads = 128;
constexpr int kStages = 3;
constexpr int kBlocksPerSm = 4;

struct Shared {
  struct Stage {
    std::byte x[kRows * kBlockBytes];
    std::byte weights[2 * kHalf * kBlockBytes];
    float x_scales[kRows];
    float half_scales[32];  // Two are used; the rest keeps the next stage aligned.
  };

  Stage stages[kStages];
  ExpertTiles experts;
};
static_assert(sizeof(Shared) <= kPortableSharedBytes);

// Bytes 0 and 2 of `e4m3` as two F16 values, each 256 times too small.
__device__ __forceinline__ uint32_t widen(uint32_t e4m3) {
  return (e4m3 & 0x00800080U) << 8 | (e4m3 & 0x007f007fU) << 7;
}

__device__ __forceinline__ void mma_f16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0,
                                        uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// `d` holds the bits of integers.
__device__ __forceinline__ void mma_int8(float (&d)[4], const uint32_t (&a)[4], uint32_t b0,
                                         uint32_t b1) {
  int sums[4];
  memcpy(sums, d, sizeof(sums));
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  memcpy(d, sums, sizeof(sums));
}

// 16 rows by 8, over 32 bytes. Both operands take their elements along K in the same order.
template <Operand kOperand>
__device__ __forceinline__ void multiply_bytes(float* sums, const uint32_t (&a)[4], uint32_t b0,
                                               uint32_t b1) {
  float d[4] = {sums[0], sums[1], sums[2], sums[3]};
  if constexpr (kOperand == Operand::kInt8) {
    mma_int8(d, a, b0, b1);
  } else if constexpr (kOperand == Operand::kFP8) {
#pragma unroll
    for (int shift = 0; shift <= 8; shift += 8) {
      const uint32_t wide[4] = {widen(a[0] >> shift), widen(a[1] >> shift), widen(a[2] >> shift),
                                widen(a[3] >> shift)};
      mma_f16(d, wide, widen(b0 >> shift), widen(b1 >> shift));
    }
  } else {
    mma_bf16(d, a, b0, b1);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = d[i];
}

template <Operand kOperand>
__device__ __forceinline__ void multiply_stage(const Shared::Stage& stage,
                                               Accumulators<kHalf>& acc) {
  const int lane = threadIdx.x % kWarpSize;
  const int first_row = threadIdx.x / kWarpSize * 16;
  constexpr bool kFp8 = kOperand == Operand::kFP8;
  float partials[kHalf] = {};
  float* sums = kOperand == Operand::kInt8 ? acc.sums : partials;
#pragma unroll
  for (int byte = 0; byte < kBlockBytes; byte += 32) {
    uint32_t a[4];
    load_matrices(a,
                  shared_address(stage.x) + swizzle(first_row + lane % 16, byte + lane / 16 * 16));
#pragma unroll
    for (int row = 0; row < 2 * kHalf; row += 16) {
      uint32_t b[4];
      load_matrices(b, shared_address(stage.weights) +
                           swizzle(row + lane / 16 * 8 + lane % 8, byte + lane / 8 % 2 * 16));
      multiply_bytes<kOperand>(sums + row / 2, a, b[0], b[1]);
      multiply_bytes<kOperand>(sums + row / 2 + 4, a, b[2], b[3]);
    }
  }
  if (kOperand == Operand::kInt8) return;
  constexpr float kWidened = 256.0F * 256.0F;
  const float upper = kFp8 ? stage.x_scales[first_row + lane / 4] * kWidened : 1;
  const float lower = kFp8 ? stage.x_scales[first_row + lane / 4 + 8] * kWidened : 1;
  const float first = kFp8 ? stage.half_scales[0] : 1;
  const float second = kFp8 ? stage.half_scales[1] : 1;
  acc.add<0, 0>(partials, upper * first, lower * first);
  acc.add<1, kHalf / 2>(partials, upper * second, lower * second);
}

template <Operand kOperand>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    product_kernel(const __grid_constant__ Product p) {
  constexpr bool kFp8 = kOperand == Operand::kFP8;
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  wait_for_previous();
  const TileSchedule<kRows, kHalf> schedule(p, shared.experts);
  const int thread = threadIdx.x;
  const int piece = thread % 8 * 16;
  const int half = thread / (kThreads / 2);
  const int within_half = thread % (kThreads / 2) * 16;

  for (int index = blockIdx.x; index < schedule.count(); index += gridDim.x) {
    const Tile tile = schedule.at(index);
    const auto weights = schedule.weights(p, tile, half * kHalf);
    const auto input_row = [&](int i) {
      return i < tile.rows ? tile.output_row(i) / p.outputs_per_input : -1;
    };
    const int scale_row = input_row(thread);
    int rows[kRows / 16];
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) rows[i] = input_row(thread / 8 + 16 * i);

    const auto fetch = [&](int block) {
      Shared::Stage& stage = shared.stages[block % kStages];
      const int byte = block * kBlockBytes + piece;
      const bool inside = byte < p.x.row_bytes;
#pragma unroll
      for (int i = 0; i < kRows / 16; ++i) {
        if (rows[i] < 0) continue;
        copy_async(shared_address(stage.x) + swizzle(thread / 8 + 16 * i, piece),
                   p.x.at(rows[i], inside ? byte : 0), inside);
      }
#pragma unroll
      for (int at = 0; at < kHalf * kBlockBytes; at += kThreads / 2 * 16) {
        copy_async(shared_address(stage.weights) + half * kHalf * kBlockBytes + at + within_half,
                   weights.elements + int64_t{block} * kPanelBytes + at + within_half);
      }
      if (kFp8 && scale_row >= 0) {
        copy_word_async(shared_address(&stage.x_scales[thread]),
                        p.x.scales + int64_t{block} * p.x.scale_stride + scale_row);
      }
      if (kFp8 && within_half == 0) {
        copy_word_async(shared_address(&stage.half_scales[half]), weights.scales + block);
      }
    };

    Accumulators<kHalf> acc;
    const int first_row = thread / kWarpSize * 16;
    __syncthreads();
#pragma unroll 1
    for (int block = 1 - kStages; block < p.weight.blocks; ++block) {
      wait_copies<kStages - 2>();
      __syncthreads();
      if (block + kStages - 1 < p.weight.blocks) fetch(block + kStages - 1);
      commit_copies();
      if (block >= 0 && first_row < tile.rows)
        multiply_stage<kOperand>(shared.stages[block % kStages], acc);
    }
    const Corner corner = corner_of(p, tile, first_row);
    if (kOperand != Operand::kBF16 && p.weight.row_scales != nullptr) {
      scale_rows<kOperand == Operand::kInt8>(p, tile, corner, acc);
    }
    store_tile(p, corner, acc);
  }
}

}  // namespace

void multiply_portable(Queue& queue, const Product& product, int tiles) {
  constexpr std::array kKernels{product_kernel<Operand::kBF16>, product_kernel<Operand::kFP8>,
                                product_kernel<Operand::kInt8>};
  queue.launch(kKernels.at(static_cast<size_t>(product.weight.input.type)),
               {.grid = dim3(std::min(tiles, kBlocksPerSm * queue.sm_count())),
                .threads = kThreads,
                .shared_bytes = sizeof(Shared)},
               product);
}

}  // namespace plait::cuda
