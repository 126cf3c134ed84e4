// mix_streams, as a sweep over the streams and a small kernel that needs whole rows' sums.
// Work      In the sweep a warp has 32 columns of all four streams, for 16 rows at a time, and
//           keeps the mixer's weights for those columns as two BF16 terms each.
// Order     Sums over a row add warps, and then chunks of 128 columns, in an order that its width
//           sets.
// Roofline  Memory: the streams are read once and written once.
#include <algorithm>

#include "backends/cuda/kernels.h"
#include "backends/cuda/ptx/vectors.cuh"

namespace plait::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kChunkCols = kWarps * kMicroGroup;
constexpr int kTileRows = 16;
// A row's sums for a chunk are z, and then the squares of the streams and of `out`.
constexpr int kStreamSquares = kMixWidth;
constexpr int kOutSquares = kMixWidth + 1;
constexpr int kSums = kMixWidth + 2;
constexpr int kMostThreads = 1024;

struct Params {
  MixStreamsArgs args;
  int width;
  int chunks;
  float* sums;  // [rows, chunks, kSums]
};

// The right operands for a warp's columns. Lane 4g + t has columns 8t to 8t + 7, as with the rows.
struct MixerWeights {
  uint4 terms[kMixWidth / 8][kStreams][2];

  __device__ __forceinline__ void load(const Params& p, int col) {
#pragma unroll
    for (int i = 0; i < kMixWidth / 8 * kStreams; ++i) {
      const int row = i / kStreams * 8 + lane_id() / 4;
      float values[8];
      load_values(p.args.mixer.weights + (row * kStreams + i % kStreams) * p.width + col, values);
      uint4(&both)[2] = terms[i / kStreams][i % kStreams];
      both[0] = pack_bf16(values);
#pragma unroll
      for (float& value : values) value -= round_bf16(value);
      both[1] = pack_bf16(values);
    }
  }

  __device__ __forceinline__ void multiply(const uint4 (&streams)[2][kStreams],
                                           float (&z)[kMixWidth / 8][4]) const {
#pragma unroll
    for (int s = 0; s < kStreams; ++s) {
      const uint32_t first[4] = {streams[0][s].x, streams[1][s].x, streams[0][s].y,
                                 streams[1][s].y};
      const uint32_t second[4] = {streams[0][s].z, streams[1][s].z, streams[0][s].w,
                                  streams[1][s].w};
#pragma unroll
      for (int i = 0; i < 2 * kMixWidth / 8; ++i) {
        const uint4 term = terms[i % 3][s][i / 3];
        mma_bf16(z[i % 3], first, term.x, term.y);
        mma_bf16(z[i % 3], second, term.z, term.w);
      }
    }
  }
};

__device__ __forceinline__ void weigh(const float (&streams)[kStreams][8], const float* weights,
                                      int step, float (&out)[8]) {
#pragma unroll
  for (int c = 0; c < 8; ++c) {
    out[c] = 0;
#pragma unroll
    for (int i = 0; i < kStreams; ++i) out[c] = fmaf(weights[i * step], streams[i][c], out[c]);
  }
}

// Steps 1 to 3 for eight columns of a row, short of the norm. Returns the two sums of squares.
__device__ __forceinline__ float2 sweep_row(const Params& p, int row, int col, bool present,
                                            uint4 y, uint4 (&pieces)[kStreams]) {
  const MixStreamsArgs& args = p.args;
  float mix[kMixWidth] = {1};
  if (args.mix.cols > 0) load_values(element_of<float>(args.mix, row), mix);
  float streams[kStreams][8];
  float values[8];
  if (args.y.cols > 0) {
    float added[8];
    unpack_bf16(y, added);
#pragma unroll
    for (int i = 0; i < kStreams; ++i) unpack_bf16(pieces[i], streams[i]);
#pragma unroll
    for (int j = 0; j < kStreams; ++j) {
      weigh(streams, &mix[2 * kStreams + j], kStreams, values);
#pragma unroll
      for (int c = 0; c < 8; ++c) values[c] = fmaf(mix[kStreams + j], added[c], values[c]);
      pieces[j] = args.mix.cols > 0 ? pack_bf16(values) : y;
      if (present) piece_of(args.streams, row, j * p.width + col) = pieces[j];
    }
  }
  float2 squares{};
#pragma unroll
  for (int i = 0; i < kStreams; ++i) {
    unpack_bf16(pieces[i], streams[i]);
    squares.x = sum_of_squares(streams[i], squares.x);
  }
  if (args.mean.cols > 0) {
    const float share = 1.0F / kStreams;
    weigh(streams, &share, 0, values);
    const uint4 mean = round_piece(values, args.rounds_mean);
    if (present) piece_of(args.mean, row, col) = mean;
  }
  if (args.out.cols > 0) {
    weigh(streams, mix, 1, values);
    const uint4 out = pack_bf16(values);
    if (present) piece_of(args.out, row, col) = out;
    unpack_bf16(out, values);
    squares.y = sum_of_squares(values);
  }
  return {lane_sum<4>(squares.x), lane_sum<4>(squares.y)};
}

template <bool kMixes>
__global__ void __launch_bounds__(kWarps* kWarpSize, kMixes ? 2 : 4)
    sweep_kernel(const __grid_constant__ Params p) {
  __shared__ float sums[2][kWarps][kTileRows][kSums];
  const MixStreamsArgs& args = p.args;
  const int rows = args.streams.rows;
  const int col = blockIdx.x * kChunkCols + warp_id() * kMicroGroup + lane_id() % 4 * 8;
  const int quad = lane_id() / 4;
  const bool inside = col < p.width;
  allow_next();
  MixerWeights weights;
  if (kMixes && inside) weights.load(p, col);
  wait_for_previous();

  int turn = 0;
  for (int first = blockIdx.y * kTileRows; first < rows;
       first += gridDim.y * kTileRows, turn ^= 1) {
    float z[kMixWidth / 8][4] = {};
    float2 squares[2] = {};
    if (inside) {
      uint4 pieces[2][kStreams] = {};
      uint4 y[2] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = first + 8 * half + quad;
        if (row < rows && args.mix.cols > 0)
          prefetch_to_l1(element_of<float>(args.mix, row, min(lane_id() % 4 * 8, kMixWidth - 1)));
        if (row < rows && args.y.cols > 0) y[half] = piece_of(args.y, row, col);
#pragma unroll
        for (int i = 0; i < kStreams; ++i) {
          if (row < rows && (args.y.cols == 0 || args.mix.cols > 0))
            pieces[half][i] = piece_of(args.streams, row, i * p.width + col);
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = first + 8 * half + quad;
        if (row - quad < rows)
          squares[half] = sweep_row(p, min(row, rows - 1), col, row < rows, y[half], pieces[half]);
      }
      if (kMixes) weights.multiply(pieces, z);
    }
    if (args.norm.weight == nullptr) continue;

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* own = sums[turn][warp_id()][8 * half + quad];
#pragma unroll
      for (int i = 0; i < kMixWidth / 4; ++i)
        own[i / 2 * 8 + lane_id() % 4 * 2 + i % 2] = z[i / 2][2 * half + i % 2];
      if (lane_id() % 4 == 0)
        own[kStreamSquares] = squares[half].x, own[kOutSquares] = squares[half].y;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < min(kTileRows, rows - first) * kSums; i += kWarps * kWarpSize) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += sums[turn][warp][i / kSums][i % kSums];
      p.sums[(int64_t{first + i / kSums} * p.chunks + blockIdx.x) * kSums + i % kSums] = sum;
    }
  }
}

// Divides each row of A, or each column, by its sum plus delta.
template <int kAlong, int kAcross>
__device__ __forceinline__ void balance(float (&a)[kStreams * kStreams], float delta) {
#pragma unroll
  for (int line = 0; line < kStreams; ++line) {
    float* own = a + line * kAcross;
    const float sum = (own[0] + own[kAlong]) + (own[2 * kAlong] + own[3 * kAlong]) + delta;
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(sum));
#pragma unroll
    for (int i = 0; i < kStreams; ++i) own[i * kAlong] *= inverse;
  }
}

// Step 4, by a warp whose lane i has z'[i]. Every lane balances all of A, to spare the exchanges.
__device__ __forceinline__ void write_mix(const StreamMixer& mixer, float z, float* mix) {
  const float mass = expf(z - lane_max<kStreams>(z));
  const float share = mass / lane_sum<kStreams>(mass) + mixer.delta;
  if (lane_id() < 2 * kStreams)
    mix[lane_id()] = lane_id() < kStreams ? sigmoid(z) + mixer.delta : 2 * sigmoid(z);
  float a[kStreams * kStreams];
#pragma unroll
  for (int i = 0; i < kStreams * kStreams; ++i)
    a[i] = __shfl_sync(kAllLanes, share, 2 * kStreams + i);
  balance<kStreams, 1>(a, mixer.delta);
  for (int iteration = 1; iteration < mixer.iterations; ++iteration) {
    balance<1, kStreams>(a, mixer.delta);
    balance<kStreams, 1>(a, mixer.delta);
  }
  if (lane_id() == 0) store_values(mix + 2 * kStreams, a);
}

// A block for each row. Its first warp finds the next mix, and the others normalise.
__global__ void __launch_bounds__(kMostThreads) finish_kernel(const __grid_constant__ Params p) {
  constexpr int kAdders = 2;
  __shared__ float sums[kAdders][kWarpSize];
  const MixStreamsArgs& args = p.args;
  const int row = blockIdx.x;
  const int own = 8 * (static_cast<int>(threadIdx.x) - kWarpSize);
  const int last = p.width - 8;
  const bool mixes = warp_id() == 0 && args.next_mix.cols > 0;
  const bool normalizes = warp_id() > 0 && args.out.cols > 0;
  allow_next();
  float weights[8];
  if (normalizes) load_values(args.norm.weight + min(own, last), weights);
  const int index = min(lane_id(), kMixWidth - 1);
  const float scale = mixes ? args.mixer.scales[min(index / kStreams, 2)] : 0;
  const float base = mixes ? args.mixer.base[index] : 0;
  wait_for_previous();
  uint4 piece = normalizes && own <= last ? piece_of(args.out, row, own) : uint4{};

  if (warp_id() < kAdders) {
    constexpr int kAtOnce = 20;
    const float* from = p.sums + int64_t{row} * p.chunks * kSums + min(lane_id(), kSums - 1);
    float sum = 0;
    for (int first = warp_id(); first < p.chunks; first += kAdders * kAtOnce) {
      float parts[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        parts[i] = first + kAdders * i < p.chunks ? from[(first + kAdders * i) * kSums] : 0;
#pragma unroll
      for (const float part : parts) sum += part;
    }
    sums[warp_id()][lane_id()] = sum;
  }
  __syncthreads();
  const auto total = [&](int i) { return sums[0][i] + sums[1][i]; };
  if (mixes) {
    const float z =
        total(index) * inverse_rms(total(kStreamSquares), kStreams * p.width, args.norm.epsilon);
    write_mix(args.mixer, scale * z + base, element_of<float>(args.next_mix, row));
  }
  if (!normalizes) return;
  const float factor = inverse_rms(total(kOutSquares), p.width, args.norm.epsilon);
  for (int col = own; col - 8 * lane_id() <= last;
       col += 8 * (static_cast<int>(blockDim.x) - kWarpSize)) {
    if (col > own && col <= last) {
      load_values(args.norm.weight + col, weights);
      piece = piece_of(args.out, row, col);
    }
    float values[8];
    unpack_bf16(piece, values);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = values[i] * factor * weights[i];
    if (col <= last) piece_of(args.out, row, col) = pack_bf16(values);
    if (args.rounded.cols == 0) continue;
    const uint4 rounded = round_piece(values, true);
    if (col <= last) piece_of(args.rounded, row, col) = rounded;
  }
}

}  // namespace

void mix_streams(Queue& queue, const MixStreamsArgs& args) {
  const int rows = args.streams.rows;
  const int width = args.streams.cols / kStreams;
  const int chunks = ceil_div(width, kChunkCols);
  auto scope = queue.scratch().scope();
  const Params params{args, width, chunks,
                      scope.take_array<float>(size_t{1} * rows * chunks * kSums)};
  const int shares =
      std::clamp(4 * queue.sm_count() / chunks, 1, std::max(1, ceil_div(rows, kTileRows)));
  queue.launch(args.next_mix.empty() ? sweep_kernel<false> : sweep_kernel<true>,
               {.grid = dim3(chunks, shares), .threads = kWarps * kWarpSize}, params);
  if (args.norm.weight == nullptr) return;
  // Few rows want the least delay, and many want many blocks at once.
  const int most_threads = rows <= queue.sm_count() ? kMostThreads : 6 * kWarpSize;
  queue.launch(finish_kernel,
               {.grid = dim3(rows),
                .threads = std::min(most_threads, kWarpSize + round_up(width / 8, kWarpSize))},
               params);
}

}  // namespace plait::cuda
