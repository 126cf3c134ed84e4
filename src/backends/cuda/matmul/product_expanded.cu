// The tiled product of weights that have to be expanded, on every GPU.
// Work      Persistent blocks of four warps. A warp has two strips, which are a gate's and its up's
//           if the matrix is gated, and all the tile's rows. Stages run on from one tile to the
//           next.
// Order     That of product.h, with a piece for a block.
#include <algorithm>

#include "backends/cuda/matmul/expand.cuh"
#include "backends/cuda/matmul/output.cuh"
#include "backends/cuda/matmul/tiles.cuh"
#include "backends/cuda/ptx/hopper.cuh"

namespace plait::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kLineBytes = 512 + kInputPadBytes;
static_assert(kExpandedHalf == kWarps * kStripRows);

PLAIT_HOST_DEVICE constexpr int stages_for(int rows) { return rows == 8 ? 3 : 2; }
PLAIT_HOST_DEVICE constexpr int most_blocks_per_sm(int rows) {
  return rows == 64 ? 2 : rows == 32 ? 3 : 4;
}

// The rows come first, then each warp's two pieces.
PLAIT_HOST_DEVICE int stage_bytes(const PieceFormat& pieces, int rows) {
  return rows * kLineBytes + 2 * kWarps * pieces.bytes;
}

__device__ int warp_index() { return threadIdx.x / kWarpSize; }
__device__ int lane_index() { return threadIdx.x % kWarpSize; }

struct Strip {
  int section;
  int index;
};

__device__ Strip own_strip(const Tile& tile, int which) {
  const int first = tile.first_col / kStripRows;
  if (tile.weight->gated) return {tile.section + which, first + warp_index()};
  return {tile.section, first + 2 * warp_index() + which};
}

template <int kRows>
class Fetcher {
 public:
  using Schedule = TileSchedule<kRows, kExpandedHalf>;

  __device__ Fetcher(const Product& p, const Schedule& schedule) : p_(p), schedule_(schedule) {}

  // Starts to copy the block's next stage, if there is one.
  __device__ void fetch(uint32_t stage) {
    if (index_ < schedule_.count()) {
      if (block_ == 0) look_up();
      fetch_pieces(stage + kRows * kLineBytes);
      fetch_rows(stage);
      if (++block_ == p_.weight.blocks) block_ = 0, index_ += gridDim.x;
    }
    commit_copies();
  }

 private:
  __device__ void look_up() {
    const Tile tile = schedule_.at(index_);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const Strip strip = own_strip(tile, which);
      pieces_[which] = tile.weight->piece(strip.section, strip.index, 0) + 16 * lane_index();
    }
    const int own = warp_index() + kWarps * lane_index();
    row_ = own < tile.rows ? tile.output_row(own) : -1;
  }

  __device__ void fetch_pieces(uint32_t to) {
    const int bytes = p_.weight.pieces.bytes;
    to += 2 * warp_index() * bytes + 16 * lane_index();
#pragma unroll
    for (const std::byte*& from : pieces_) {
#pragma unroll
      for (int at = 0; at <= kPieceElementBytes; at += 512) {
        if (at < kPieceElementBytes || at + 16 * lane_index() < bytes)
          copy_async(to + at, from + at);
      }
      from += bytes;
      to += bytes;
    }
  }

  // A warp takes every fourth row.
  __device__ void fetch_rows(uint32_t to) {
    if (block_ == 0 && row_ >= 0) row_ /= p_.outputs_per_input;
    const int bytes = 2 * p_.weight.pieces.cols();
    const int byte = block_ * bytes + 16 * lane_index();
    const bool inside = byte < p_.x.row_bytes;
    to += warp_index() * kLineBytes + 16 * lane_index();
#pragma unroll 4
    for (int i = 0; i < kRows / kWarps; ++i) {
      const int row = __shfl_sync(kAllLanes, row_, i);
      if (row < 0 || 16 * lane_index() >= bytes) continue;
      copy_async(to + i * kWarps * kLineBytes, p_.x.at(row, inside ? byte : 0), inside);
    }
  }

  const Product& p_;
  const Schedule& schedule_;
  int index_ = blockIdx.x;
  int block_ = 0;
  int row_ = -1;  // Of the input: the warp's, one in each lane.
  const std::byte* pieces_[2] = {};
};

// The first of the four neighbouring outputs that a lane and the one four away have between them.
__device__ int first_output(Strip strip) {
  return shuffle_row(strip.index * kStripRows + (lane_index() / 4 & 6));
}

__device__ int odd_quad() { return lane_index() / 4 % 2; }

// The two lanes swap, so that each has all four outputs of one row.
__device__ __forceinline__ void store_four(const Output& out, int row, int col,
                                           const float (&sums)[4]) {
  const bool odd = odd_quad() == 1;
  float values[4];
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    const float other = __shfl_xor_sync(kAllLanes, odd ? sums[i] : sums[i + 1], 4);
    values[i] = odd ? other : sums[i];
    values[i + 1] = odd ? sums[i + 1] : other;
  }
  if (row < 0 || col >= out.cols) return;
  if (!out.aligned || out.bias != nullptr) {
    return store_unaligned(out, row, col, {values[0], values[1], values[2], values[3]});
  }
  const int64_t at = row * out.stride + col;
  if (out.f32) {
    *reinterpret_cast<float4*>(static_cast<float*>(out.data) + at) = {values[0], values[1],
                                                                      values[2], values[3]};
    return;
  }
  auto* to = reinterpret_cast<uint2*>(static_cast<uint16_t*>(out.data) + at);
  if (out.accumulate) {
    const uint2 old = __ldcg(to);
    values[0] += bf16_low(old.x), values[1] += bf16_high(old.x);
    values[2] += bf16_low(old.y), values[3] += bf16_high(old.y);
  }
  *to = {pack_bf16(values[0], values[1]), pack_bf16(values[2], values[3])};
}

template <int kRows>
__device__ void prefetch_first_tile(
    [[maybe_unused]] const Product& p,
    [[maybe_unused]] const TileSchedule<kRows, kExpandedHalf>& schedule) {
#if PLAIT_HOPPER
  constexpr int kMostPieces = 8;
  if (lane_index() >= 2 || blockIdx.x >= schedule.count()) return;
  const Tile tile = schedule.at(blockIdx.x);
  const Strip strip = own_strip(tile, lane_index());
  bulk_prefetch(tile.weight->piece(strip.section, strip.index, 0),
                min(p.weight.blocks, kMostPieces) * p.weight.pieces.bytes);
#endif
}

template <int kRows>
__global__ void __launch_bounds__(kThreads, most_blocks_per_sm(kRows))
    product_kernel(const __grid_constant__ Product p) {
  constexpr int kTiles = kRows / 8;
  constexpr int kStages = stages_for(kRows);
  extern __shared__ __align__(128) std::byte memory[];
  const PieceFormat& pieces = p.weight.pieces;
  const int bytes = stage_bytes(pieces, kRows);
  const TileSchedule<kRows, kExpandedHalf> schedule(
      p, *reinterpret_cast<ExpertTiles*>(memory + kStages * bytes));
  allow_next();  // No sooner, since the next product may read the lists without waiting.
  if (p.expert_count == 0 || p.lists_settled) prefetch_first_tile(p, schedule);
  wait_for_previous();

  Fetcher<kRows> fetcher(p, schedule);
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage)
    fetcher.fetch(shared_address(memory) + stage * bytes);
  int stage = 0;
  for (int index = blockIdx.x; index < schedule.count(); index += gridDim.x) {
    const Tile tile = schedule.at(index);
    const Strip strips[2] = {own_strip(tile, 0), own_strip(tile, 1)};
    int rows[kTiles];
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const int own = 8 * i + lane_index() % 4 * 2 + odd_quad();
      rows[i] = own < tile.rows ? tile.output_row(own) : -1;
    }
    float factors[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Strip strip = strips[i / 2];
      factors[i / 2][i % 2] =
          tile.weight->factor(strip.section, first_output(strip) + odd_quad() + i % 2 * 2).scale;
    }

    float sums[2][kTiles][4] = {};
#pragma unroll 1
    for (int block = 0; block < p.weight.blocks; ++block) {
      float scales[2] = {1, 1};
      if (p.weight.scales != nullptr) {
#pragma unroll
        for (int s = 0; s < 2; ++s) {
          scales[s] =
              tile.weight->scales_of(strips[s].section, strips[s].index * kStripRows)[block];
        }
      }
      wait_copies<kStages - 2>();
      __syncthreads();
      fetcher.fetch(shared_address(memory) + (stage == 0 ? kStages - 1 : stage - 1) * bytes);
      const std::byte* lines = memory + stage * bytes;
      const std::byte* own = lines + lane_index() / 4 * kLineBytes + lane_index() % 4 * 16;
      float partials[2][kTiles][4] = {};
      multiply_pieces(
          pieces, lines + kRows * kLineBytes + 2 * warp_index() * pieces.bytes,
          [&](int step, int i) {
            return *reinterpret_cast<const uint4*>(own + 8 * i * kLineBytes + 2 * kStepCols * step);
          },
          partials);
#pragma unroll
      for (int i = 0; i < 8 * kTiles; ++i) {
        float& sum = sums[i % 2][i / 8][i / 2 % 4];
        sum = fmaf(partials[i % 2][i / 8][i / 2 % 4], scales[i % 2], sum);
      }
      if (++stage == kStages) stage = 0;
    }

#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        sums[0][i][j] *= factors[0][j / 2];
        sums[1][i][j] *= factors[1][j / 2];
        if (p.weight.gated) sums[0][i][j] = silu(sums[0][i][j]) * sums[1][i][j];
      }
      store_four(p.out, rows[i], first_output(strips[0]), sums[0][i]);
      if (!p.weight.gated) store_four(p.out, rows[i], first_output(strips[1]), sums[1][i]);
    }
  }
}

}  // namespace

size_t expanded_shared_bytes(const PackedMatrix& weight, int rows) {
  return stages_for(rows) * stage_bytes(weight.pieces, rows) + sizeof(ExpertTiles);
}

void multiply_expanded(Queue& queue, const Product& product, TileShape tile, int tiles) {
  constexpr size_t kReservedBytes = 1024;  // By the hardware, for each block.
  const size_t bytes = expanded_shared_bytes(product.weight, tile.rows);
  const int per_sm =
      std::min<int>(most_blocks_per_sm(tile.rows),
                    (queue.max_shared_bytes() + kReservedBytes) / (bytes + kReservedBytes));
  queue.launch(tile.rows == 8    ? product_kernel<8>
               : tile.rows == 16 ? product_kernel<16>
               : tile.rows == 32 ? product_kernel<32>
                                 : product_kernel<64>,
               {.grid = dim3(std::min(tiles, per_sm * queue.sm_count())),
                .threads = kThreads,
                .shared_bytes = bytes},
               product);
}

}  // namespace plait::cuda
