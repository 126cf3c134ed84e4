// score_entries.
// Work      A warp keeps one row's heads as right operands, and takes its keys 16 at a time
//           straight from memory. Lane 4g + t has the t-th group of keys g and g + 8, and so one
//           scale for each.
// Order     A score depends on its row and key alone.
// Roofline  The tensor cores, and the instructions that expand the keys.
#include <algorithm>

#include "backends/cuda/kernels.h"
#include "backends/cuda/sparse/entries.cuh"

namespace plait::cuda {
namespace {

using namespace sparse;

constexpr int kWarps = 4;
constexpr int kWarpKeys = 64;
constexpr int kBlockKeys = kWarps * kWarpKeys;
// Packed keys are expanded too small by 2 to this power, so that one BF16 factor will do. It
// saturates only for keys beyond 2¹⁹, which no norm gives.
constexpr int kKeyShortfall = 16;

// A lane's group of one key.
template <bool kPacked>
struct Key {
  uint4 pieces[kPacked ? 1 : 4];
  uint32_t scale;

  __device__ __forceinline__ void load(EntryPlace place) {
    const int group = lane_id() % 4;
#pragma unroll
    for (int i = 0; i < (kPacked ? 1 : 4); ++i)
      pieces[i] = reinterpret_cast<const uint4*>(place.codes)[kPacked ? group : 4 * group + i];
    if (kPacked) scale = static_cast<uint32_t>(place.scales[group]);
  }

  // Eight of its values.
  __device__ __forceinline__ void widen(int part, uint32_t (&pairs)[4]) const {
    const uint4 piece = pieces[kPacked ? 0 : part];
    const uint32_t words[4] = {piece.x, piece.y, piece.z, piece.w};
    if (kPacked) {
      mx::widen_e2m1(words[part],
                     min(scale + mx::kE2M1Shortfall - kKeyShortfall, 254) * (expand::kBoth << 7),
                     pairs);
    } else {
      memcpy(pairs, words, sizeof(words));
    }
  }
};

template <int kTiles>
struct Heads {
  uint4 q[kTiles][4];
  float weights[kTiles][2];

  __device__ __forceinline__ Heads(const ScoreEntriesArgs& args, int row) {
    const int heads = args.weights.cols;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int head = 8 * tile + lane_id() / 4;
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        q[tile][part] =
            head < heads
                ? piece_of(args.q, row, head * kIndexWidth + lane_id() % 4 * kMicroGroup + 8 * part)
                : uint4{};
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int summed = 8 * tile + lane_id() % 4 * 2 + i;
        weights[tile][i] = summed < heads ? *element_of<float>(args.weights, row, summed) : 0;
      }
    }
  }

  // Of the quad's two keys.
  template <bool kPacked>
  __device__ __forceinline__ float2 score(const Key<kPacked>& low, const Key<kPacked>& high) const {
    float products[kTiles][4] = {};
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      uint32_t pairs[2][4];
      low.widen(part, pairs[0]);
      high.widen(part, pairs[1]);
      const uint32_t first[4] = {pairs[0][0], pairs[1][0], pairs[0][1], pairs[1][1]};
      const uint32_t second[4] = {pairs[0][2], pairs[1][2], pairs[0][3], pairs[1][3]};
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile)
        mma_bf16(products[tile], first, q[tile][part].x, q[tile][part].y);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile)
        mma_bf16(products[tile], second, q[tile][part].z, q[tile][part].w);
    }
    float2 sums{};
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      sums.x = fmaf(weights[i / 2][i % 2], fmaxf(products[i / 2][i % 2], 0), sums.x);
      sums.y = fmaf(weights[i / 2][i % 2], fmaxf(products[i / 2][2 + i % 2], 0), sums.y);
    }
    return {lane_sum<4>(sums.x), lane_sum<4>(sums.y)};
  }
};

template <bool kPacked, int kTiles>
__global__ void __launch_bounds__(kWarps* kWarpSize, kTiles == 4 ? 3 : 2)
    score_kernel(const __grid_constant__ WithBatch<ScoreEntriesArgs> p) {
  constexpr int kAtOnce = kPacked ? kWarpKeys / 8 : 2;  // Keys of a quad.
  const auto& [args, batch] = p;
  const Eligible& eligible = args.eligible;
  allow_next();
  const int row = blockIdx.x;
  const RowInfo info = batch.rows[eligible.first_row + row];
  const int count = eligible.count(info);
  const int start = blockIdx.y * kBlockKeys + warp_id() * kWarpKeys;
  if (blockIdx.y > 0 && start >= count) return;
  wait_for_previous();
  if (count <= args.enough || start >= count) return;
  const Heads<kTiles> heads(args, row);
  const float factor = (kPacked ? 1 << kKeyShortfall : 1) / sqrtf(static_cast<float>(args.q.cols));
  float* scores = element_of<float>(args.scores, row);

  for (int run = start; run < count; run += gridDim.y * kBlockKeys) {
#pragma unroll 1
    for (int first = run + lane_id() / 4; first < run + kWarpKeys; first += 8 * kAtOnce) {
      Key<kPacked> keys[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        keys[i].load(EntryPlace::of_key(eligible.keys, batch.slots, info.slot,
                                        eligible.entry(row, min(first + 8 * i, count - 1))));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; i += 2) {
        const float2 two = heads.score(keys[i], keys[i + 1]);
        const int index = first + 8 * (i + lane_id() % 2);
        if (lane_id() % 4 < 2 && index < count)
          scores[index] = factor * (lane_id() % 2 == 0 ? two.x : two.y);
      }
    }
  }
}

}  // namespace

void score_entries(Queue& queue, const ScoreEntriesArgs& args) {
  static_assert(kMostIndexHeads == 64);
  const bool packed = args.eligible.keys.format.packed();
  const auto kernel = args.weights.cols <= 32
                          ? (packed ? score_kernel<true, 4> : score_kernel<false, 4>)
                          : (packed ? score_kernel<true, 8> : score_kernel<false, 8>);
  const int rows = args.q.rows;
  const int wanted = (rows == 1 ? 3 : 12) * queue.sm_count() / std::max(rows, 1);
  queue.launch(kernel,
               {.grid = dim3(rows, std::clamp(wanted, 1, ceil_div(args.scores.cols, kBlockKeys))),
                .threads = kWarps * kWarpSize},
               WithBatch<ScoreEntriesArgs>{args, *args.eligible.batch});
}

}  // namespace plait::cuda
