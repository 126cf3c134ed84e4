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

struct Strip {
  int section;
  int index;
};

// A Tile with no pointer into the kernel's parameters, which would be slow to follow.
struct Work {
  int expert;  // Negative without lists.
  int first_row;
  int rows;
  int first_strip;

  __device__ bool shared(const Product& p) const { return expert == p.lists.experts; }

  __device__ Strip strip(const Product& p, int which) const {
    const int matrix = shared(p) ? 0 : max(expert, 0);
    if (p.weight.gated) return {2 * matrix + which, first_strip + warp_id()};
    return {matrix, first_strip + 2 * warp_id() + which};
  }

  __device__ PackedMatrix weight(const Product& p) const {
    PackedMatrix own = p.weight;
    if (shared(p)) {
      own.elements = p.shared.elements;
      own.scales = p.shared.scales;
      own.row_scales = p.shared.row_scales;
    }
    return own;
  }

  // Negative if the tile has no such row.
  __device__ int output_row(const Product& p, int i) const {
    if (i >= rows) return -1;
    return expert < 0 ? first_row + i
                      : __ldcg(p.lists.rows + int64_t{expert} * p.lists.capacity + first_row + i);
  }
};

// The block's tiles, in turn. A warp's lanes look up 32 at once.
template <int kRows>
class WorkList {
 public:
  using Schedule = TileSchedule<kRows, kExpandedHalf>;

  __device__ WorkList(const Product& p, const Schedule& schedule) : p_(p), schedule_(schedule) {}

  __device__ bool has_next() const { return blockIdx.x + taken_ * gridDim.x < schedule_.count(); }

  __device__ Work next() {
    if (taken_ % kWarpSize == 0) look_up();
    const int lane = taken_++;
    const int sizes = __shfl_sync(kAllLanes, sizes_, lane);
    return {.expert = __shfl_sync(kAllLanes, expert_, lane),
            .first_row = __shfl_sync(kAllLanes, first_row_, lane),
            .rows = sizes & 0xff,
            .first_strip = sizes >> 8};
  }

 private:
  __device__ void look_up() {
    const Tile tile =
        schedule_.at(min(blockIdx.x + (taken_ + lane_id()) * gridDim.x, schedule_.count() - 1));
    expert_ = tile.list == nullptr        ? -1
              : tile.weight == &p_.shared ? p_.lists.experts
                                          : tile.section >> (p_.weight.gated ? 1 : 0);
    first_row_ = tile.first_row;
    sizes_ = tile.first_col / kStripRows << 8 | tile.rows;
  }

  const Product& p_;
  const Schedule& schedule_;
  unsigned taken_ = 0;
  int expert_ = 0;
  int first_row_ = 0;
  int sizes_ = 0;
};

template <int kRows>
class Fetcher {
 public:
  __device__ Fetcher(const Product& p, const WorkList<kRows>& list) : p_(p), list_(list) {}

  // Needs nothing of the kernel before, but for the lists.
  __device__ void prefetch_first_tile() const {
#if PLAIT_HOPPER
    constexpr int kMostPieces = 16;
    if (!list_.has_next()) return;
    const Work work = WorkList<kRows>(list_).next();
    const Strip strip = work.strip(p_, lane_id());
    if (lane_id() >= 2) return;
    bulk_prefetch(work.weight(p_).piece(strip.section, strip.index, 0),
                  min(p_.weight.blocks, kMostPieces) * p_.weight.pieces.bytes);
#endif
  }

  // Starts to copy the block's next stage, if there is one.
  __device__ void fetch(uint32_t stage) {
    if (blocks_left_ == 0 && list_.has_next()) start(list_.next());
    if (blocks_left_ > 0) {
      fetch_pieces(stage + kRows * kLineBytes);
      fetch_rows(stage);
      --blocks_left_;
    }
    commit_copies();
  }

 private:
  __device__ void start(const Work& work) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const Strip strip = work.strip(p_, which);
      pieces_[which] = work.weight(p_).piece(strip.section, strip.index, 0) + 16 * lane_id();
    }
    row_ = work.output_row(p_, warp_id() + kWarps * lane_id());
    own_rows_ = (work.rows + kWarps - 1 - warp_id()) / kWarps;
    blocks_left_ = p_.weight.blocks;
    byte_ = 16 * lane_id();
  }

  __device__ void fetch_pieces(uint32_t to) {
    const int bytes = p_.weight.pieces.bytes;
    const bool has_scales = kPieceElementBytes + 16 * lane_id() < bytes;
    to += 2 * warp_id() * bytes + 16 * lane_id();
#pragma unroll
    for (const std::byte*& from : pieces_) {
#pragma unroll
      for (int at = 0; at < kPieceElementBytes; at += 512) copy_async(to + at, from + at);
      if (has_scales) copy_async(to + kPieceElementBytes, from + kPieceElementBytes);
      from += bytes;
      to += bytes;
    }
  }

  // A warp takes every fourth row.
  __device__ void fetch_rows(uint32_t to) {
    const Activations& x = p_.x;
    const int bytes = 2 * p_.weight.pieces.cols();
    if (blocks_left_ == p_.weight.blocks && p_.outputs_per_input > 1) row_ /= p_.outputs_per_input;
    const bool inside = static_cast<int>(byte_) < x.row_bytes;
    const std::byte* block = x.data + (inside ? byte_ / kBlockBytes : 0) * x.block_stride;
    const int within = inside ? byte_ % kBlockBytes : 0;
    const int twist = x.swizzled ? 0x70 : 0;
    const auto row_stride = static_cast<uint32_t>(x.row_stride);
    to += warp_id() * kLineBytes + 16 * lane_id();
#pragma unroll(kRows > 16 ? 4 : 1)
    for (int i = 0; i < own_rows_; ++i) {
      const uint32_t row = __shfl_sync(kAllLanes, row_, i);
      if (16 * lane_id() >= bytes) continue;
      copy_async(to + i * kWarps * kLineBytes,
                 block + uint64_t{row} * row_stride + (within ^ (16 * row & twist)), inside);
    }
    byte_ += bytes;
  }

  const Product& p_;
  WorkList<kRows> list_;
  int blocks_left_ = 0;
  unsigned byte_ = 0;  // The lane's, along a row.
  int own_rows_ = 0;
  int row_ = -1;  // Of the input: the warp's, one in each lane.
  const std::byte* pieces_[2] = {};
};

// The first of the four neighbouring outputs that a lane and the one four away have between them.
__device__ int first_output(Strip strip) {
  return shuffle_row(strip.index * kStripRows + (lane_id() / 4 & 6));
}

__device__ int odd_quad() { return lane_id() / 4 % 2; }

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
  WorkList<kRows> list(p, schedule);
  Fetcher<kRows> fetcher(p, list);
  if (p.expert_count == 0 || p.lists_settled) fetcher.prefetch_first_tile();
  wait_for_previous();

#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage)
    fetcher.fetch(shared_address(memory) + stage * bytes);
  int stage = 0;
  while (list.has_next()) {
    const Work work = list.next();
    const PackedMatrix weight = work.weight(p);
    const Strip strips[2] = {work.strip(p, 0), work.strip(p, 1)};
    int rows[kTiles];
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      rows[i] = work.output_row(p, 8 * i + lane_id() % 4 * 2 + odd_quad());
    float factors[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Strip strip = strips[i / 2];
      factors[i / 2][i % 2] =
          weight.factor(strip.section, first_output(strip) + odd_quad() + i % 2 * 2).scale;
    }

    float sums[2][kTiles][4] = {};
#pragma unroll 1
    for (int block = 0; block < p.weight.blocks; ++block) {
      float scales[2] = {1, 1};
      if (p.weight.scales != nullptr) {
#pragma unroll
        for (int s = 0; s < 2; ++s) {
          scales[s] = weight.scales_of(strips[s].section, strips[s].index * kStripRows)[block];
        }
      }
      wait_copies<kStages - 2>();
      __syncthreads();
      fetcher.fetch(shared_address(memory) + (stage == 0 ? kStages - 1 : stage - 1) * bytes);
      const std::byte* lines = memory + stage * bytes;
      const std::byte* own = lines + lane_id() / 4 * kLineBytes + lane_id() % 4 * 16;
      float partials[2][kTiles][4] = {};
      multiply_pieces(
          pieces, lines + kRows * kLineBytes + 2 * warp_id() * pieces.bytes,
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
  const size_t all_bytes = queue.max_shared_bytes() + kReservedBytes;
  size_t bytes = expanded_shared_bytes(product.weight, tile.rows);
  const int per_sm = std::min<int>({most_blocks_per_sm(tile.rows),
                                    static_cast<int>(all_bytes / (bytes + kReservedBytes)),
                                    ceil_div(tiles, queue.sm_count())});
  // Blocks go wherever there is room first. Only their size keeps them from piling up there.
  bytes = std::max(bytes, all_bytes / (per_sm + 1));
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
