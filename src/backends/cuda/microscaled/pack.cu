// A thread packs the elements of one group of one row, or one scale.
#include <bit>

#include "backends/cuda/microscaled/codes.cuh"
#include "backends/cuda/microscaled/pack.h"
#include "backends/cuda/ptx/vectors.cuh"
#include "ops/dummy.h"

namespace plait::cuda::mx {
namespace {

constexpr int kThreads = 256;

struct Params {
  Packed to;
  bool scales;
  RowRange rows;
  const uint8_t* from;  // Null for dummy weights.
  uint64_t seed;
  uint32_t dummy_scale;
};

// Where a group of a row belongs.
struct Place {
  std::byte* slab;
  int warp;
  int quad;
  int row;
  int group;

  __device__ Place(const Packed& to, int64_t source_row, int source_group) {
    auto index = static_cast<int>(source_row % to.rows);
    if (to.gated) index = index % (to.rows / 2) * 2 + index / (to.rows / 2);
    slab = to.panel(static_cast<int>(source_row / to.rows), index / kPanelRows) +
           source_group / 2 * slab_bytes(to.fp4);
    warp = index % kPanelRows / 16;
    quad = index % 16 / 2;
    row = index % 2;
    group = source_group % 2;
  }
};

__device__ void pack_scale(const Packed& to, int64_t row, int group, uint32_t code) {
  const uint32_t exponent = code + scale_shift(to.fp4);
  if (to.fp4) {
    const Place at(to, row, group);
    at.slab[element_bytes(true) + (8 * at.warp + at.quad) * 4 + 2 * at.group + at.row] =
        static_cast<std::byte>(exponent);
    return;
  }
  for (int i = 0; i < kScaleTile; ++i) {
    const Place at(to, row * kScaleTile + i, group);
    reinterpret_cast<uint16_t*>(
        at.slab + element_bytes(false))[4 * at.warp + 2 * at.group + at.row] = exponent << 7;
  }
}

// The codes of a group's 16 pairs: a byte for each with FP4, and two with FP8.
template <bool kFP4>
__device__ void read_pairs(const Params& p, int64_t local_group, int64_t group,
                           uint32_t (&pairs)[16]) {
  constexpr int kPieces = kFP4 ? 1 : 2;
  uint4 pieces[kPieces] = {};
  for (int i = 0; p.from != nullptr && i < kPieces; ++i) {
    pieces[i] = reinterpret_cast<const uint4*>(p.from)[local_group * kPieces + i];
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const uint64_t index = group * kMicroGroup + 2 * i;
    if (p.from != nullptr) {
      pairs[i] = 0;
      memcpy(&pairs[i], reinterpret_cast<const std::byte*>(pieces) + kPieces * i, kPieces);
    } else if (kFP4) {
      pairs[i] = dummy_nibble(WeightFormat::kMXFP4, p.seed, index) |
                 dummy_nibble(WeightFormat::kMXFP4, p.seed, index + 1) << 4;
    } else {
      pairs[i] =
          to_e4m3(dummy_unit(p.seed, index) * kE4M3Max, dummy_unit(p.seed, index + 1) * kE4M3Max);
    }
  }
}

template <bool kFP4>
__global__ void pack_kernel(const __grid_constant__ Params p) {
  wait_for_previous();
  const int groups = p.to.cols / kMicroGroup;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= p.rows.count * groups) return;
  const int64_t row = p.rows.first + index / groups;
  const auto group = static_cast<int>(index % groups);
  if (p.scales)
    return pack_scale(p.to, row, group, p.from != nullptr ? p.from[index] : p.dummy_scale);

  uint32_t pairs[16];
  read_pairs<kFP4>(p, index, row * groups + group, pairs);
  const Place at(p.to, row, group);
  auto* words = reinterpret_cast<uint32_t*>(at.slab);
#pragma unroll
  for (int t = 0; t < 4; ++t) {
    const int lane = 4 * at.quad + t;
    if (kFP4) {
      words[(kWarpSize * at.warp + lane) * 4 + 2 * at.group + at.row] =
          spread_e2m1(pairs[t] | pairs[4 + t] << 8 | pairs[8 + t] << 16 | pairs[12 + t] << 24);
    } else {
      uint32_t* own = words + ((2 * at.warp + at.group) * kWarpSize + lane) * 4 + at.row;
      own[0] = spread_e4m3(pairs[t] | pairs[4 + t] << 16);
      own[2] = spread_e4m3(pairs[8 + t] | pairs[12 + t] << 16);
    }
  }
}

void launch(Queue& queue, const Params& params) {
  const int64_t threads = params.rows.count * (params.to.cols / kMicroGroup);
  queue.launch_always(params.to.fp4 ? pack_kernel<true> : pack_kernel<false>,
                      {.grid = dim3(ceil_div(threads, kThreads)), .threads = kThreads}, params);
  queue.barrier();
}

}  // namespace

void pack_rows(Queue& queue, const Matrix& to, Plane plane, const RowRange& rows,
               const void* from) {
  launch(queue, {Packed::of(to), plane == Plane::kScales, rows, static_cast<const uint8_t*>(from)});
}

void pack_dummy_rows(Queue& queue, const Matrix& to, Plane plane, const DummyWeights& dummy) {
  const MatrixShape& shape = to.shape;
  const bool scales = plane == Plane::kScales;
  launch(queue, {Packed::of(to),
                 scales,
                 {0, int64_t{shape.count} * shape.rows / (scales ? shape.scale_rows() : 1)},
                 nullptr,
                 dummy.seed,
                 std::bit_cast<uint32_t>(dummy_scale(shape.format, dummy.limit)) >> 23});
}

}  // namespace plait::cuda::mx
