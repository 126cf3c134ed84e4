// A block keeps the best of a span of contenders. It holds their ranks in registers, finds the rank
// of the last that it keeps by three histograms, and hands those over in order.
#pragma once

#include "backends/cuda/ptx/vectors.cuh"

namespace plait::cuda::selection {

inline constexpr int kThreads = 1024;
inline constexpr int kEach = 16;
inline constexpr int kSpan = kThreads * kEach;
inline constexpr int kMostKept = kSpan / 4;
inline constexpr int kBins = 2 * kThreads;

struct Cut {
  uint32_t rank;
  int ties;  // How many of that rank are kept.
};

// Absent contenders have rank 0, below all others.
__device__ __forceinline__ Cut find_cut(const uint32_t (&ranks)[kEach], int each, int kept,
                                        int* sums) {
  __shared__ int bins[kBins];
  __shared__ Cut found;
  Cut cut{0, kept};
  uint32_t known = 0;
#pragma unroll 1
  for (int pass = 0; pass < 3; ++pass) {
    const int shift = max(21 - 11 * pass, 0);
    bins[threadIdx.x] = bins[kThreads + threadIdx.x] = 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (i < each && ranks[i] != 0 && (ranks[i] & known) == cut.rank)
        atomicAdd(&bins[(ranks[i] & ~known) >> shift], 1);
    }
    __syncthreads();
    const uint32_t upper = kBins - 1 - 2 * threadIdx.x;
    const int in_upper = bins[upper];
    const int in_both = in_upper + bins[upper - 1];
    const int left = cut.ties - block_sum_before(in_both, sums);
    if (left > 0 && left <= in_both) {
      found = left <= in_upper ? Cut{cut.rank | upper << shift, left}
                               : Cut{cut.rank | (upper - 1) << shift, left - in_upper};
    }
    __syncthreads();
    cut = found;
    known = UINT32_MAX << shift;
  }
  return cut;
}

// rank_at(i) is above 0 for each i below `size`. Calls keep(place, i) for the `kept` highest,
// with ties to the lower i, and places in the order of i. There is at least one, and at most
// `size` and kMostKept. Loads overlap only if rank_at has no branch.
template <typename RankAt, typename Keep>
__device__ __forceinline__ void keep_best(int size, int kept, const RankAt& rank_at,
                                          const Keep& keep) {
  constexpr int kAtOnce = 4;
  __shared__ int sums[kThreads / kWarpSize];
  __shared__ uint16_t winners[kMostKept];
  const int each = ceil_div(size, kThreads);
  const int first = warp_id() * each * kWarpSize + lane_id();
  uint32_t ranks[kEach] = {};
#pragma unroll
  for (int run = 0; run < kEach; run += kAtOnce) {
    if (run >= each) break;
#pragma unroll
    for (int i = run; i < run + kAtOnce; ++i) {
      const int at = first + i * kWarpSize;
      const uint32_t rank = rank_at(min(at, size - 1));
      ranks[i] = i < each && at < size ? rank : 0;
    }
  }
  const Cut cut = find_cut(ranks, each, kept, sums);

  // Those above the cut count in the low half, and those on it in the high half.
  int own = 0;
#pragma unroll
  for (const uint32_t rank : ranks) own += (rank > cut.rank) + ((rank == cut.rank) << 16);
  int before = __shfl_sync(kAllLanes, block_sum_before(own, sums), 0);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (i >= each) break;
    const uint32_t above = __ballot_sync(kAllLanes, ranks[i] > cut.rank);
    const uint32_t level = __ballot_sync(kAllLanes, ranks[i] == cut.rank);
    const uint32_t earlier = (1U << lane_id()) - 1;
    const int ties = (before >> 16) + __popc(level & earlier);
    const int place = (before & 0xffff) + __popc(above & earlier) + min(ties, cut.ties);
    before += __popc(above) + (__popc(level) << 16);
    if (ranks[i] > cut.rank || (ranks[i] == cut.rank && ties < cut.ties))
      winners[place] = first + i * kWarpSize;
  }
  __syncthreads();
#pragma unroll 1
  for (int place = threadIdx.x; place < kept; place += kThreads) keep(place, winners[place]);
}

// The inverse of rank_of.
__device__ __forceinline__ float value_of(uint32_t rank) {
  return __uint_as_float(rank >> 31 != 0 ? rank & 0x7fffffffU : ~rank);
}

}  // namespace plait::cuda::selection
