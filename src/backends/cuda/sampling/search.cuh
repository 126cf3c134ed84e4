// Exact searches in one row's order of tokens, by one block, without sorting the row.
//
// Threads meet tokens in no fixed order. Results do not depend on it: they are made of integer
// sums, and comparisons of keys that are all different.
#pragma once

#include "backends/cuda/sampling/order.cuh"

namespace plait::cuda::sampling {

inline constexpr int kSearchThreads = 512;
inline constexpr int kSearchWarps = kSearchThreads / kWarpSize;
inline constexpr int kMaxListed = 64;

using Weight = unsigned long long;

// The sum over this lane and those below it.
__device__ __forceinline__ Weight lane_prefix_sum(Weight value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const Weight earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % kWarpSize >= distance) value += earlier;
  }
  return value;
}

// Lives in shared memory. All threads of the block call each function together.
class Search {
 public:
  // After list_first: the keys of the first tokens, in order.
  Key listed[kMaxListed];

  // Calls visit(key, logit) for each token whose key is at least `floor`, in some thread. Only the
  // groups that hold such tokens are read.
  template <typename Visit>
  __device__ void for_each(const Row& row, Key floor, Visit visit) {
    constexpr int kInFlight = 4;
    const int count = find_groups(row, floor);
    const float least = floor == 0 ? -INFINITY : logit_of(floor);
    for (int first = threadIdx.x / kWarpSize; first < count; first += kInFlight * kSearchWarps) {
      Four fours[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int at = first + i * kSearchWarps;
        if (at < count) fours[i] = row.load(groups_[at]);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kSearchWarps >= count) break;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int token = fours[i].first_token + j;
          const float logit = canonical(fours[i].logits[j]);
          if (logit < least) continue;
          const Key key = key_of(logit, token);
          if (key >= floor && token < row.vocabulary) visit(key, logit);
        }
      }
    }
    __syncthreads();
  }

  // The largest of the threads' keys.
  __device__ Key largest(Key key) {
    share(warp_max(key));
    return warp_max(of_warps_[threadIdx.x % kSearchWarps]);
  }

  __device__ Key first_key(const Row& row) {
    Key best = 0;
    for (int group = threadIdx.x; group < row.groups; group += kSearchThreads) {
      best = max(best, row.leaders[group]);
    }
    return largest(best);
  }

  struct Sums {
    Weight before;  // Of the threads below this one.
    Weight total;
  };

  __device__ Sums sum(Weight weight) {
    const Weight through = lane_prefix_sum(weight);
    share(__shfl_sync(kAllLanes, through, kWarpSize - 1));
    Sums sums{through - weight, 0};
#pragma unroll
    for (int warp = 0; warp < kSearchWarps; ++warp) {
      if (warp < threadIdx.x / kWarpSize) sums.before += of_warps_[warp];
      sums.total += of_warps_[warp];
    }
    return sums;
  }

  // Among tokens from `floor` up, keeps those with a weight under `limit` before them, and returns
  // their floor. A token weighs weigh(logit). This is a radix selection, a pass for each digit.
  template <typename Weigh>
  __device__ Key cut(const Row& row, Key floor, Weight limit, Weigh weigh) {
    constexpr int kOwnBins = kBins / kSearchThreads;
    Key prefix = 0;
    for (int shift = kKeyBits - kDigitBits; shift >= 0; shift -= kDigitBits) {
      for (int bin = threadIdx.x; bin < kBins; bin += kSearchThreads) bins_[bin] = 0;
      const Key end = prefix + (Key{kBins} << shift);
      for_each(row, max(floor, prefix), [&](Key key, float logit) {
        if (key < end) add_to_bin(key >> shift & (kBins - 1), weigh(logit));
      });

      const int highest = kBins - 1 - threadIdx.x * kOwnBins;
      Weight own = 0;
#pragma unroll
      for (int i = 0; i < kOwnBins; ++i) own += bins_[highest - i];
      auto [before, total] = sum(own);
      if (total < limit) return floor;
#pragma unroll
      for (int i = 0; i < kOwnBins; ++i) {
        const Weight weight = bins_[highest - i];
        if (before < limit && limit <= before + weight) crossing_ = {highest - i, before, weight};
        before += weight;
      }
      __syncthreads();
      prefix |= static_cast<Key>(crossing_.bin) << shift;
      limit -= crossing_.before;
      // Once the logit is known, only a cut between tied tokens needs the digits of their ids.
      if (shift <= kTokenBits && crossing_.weight - weigh(logit_of(prefix)) < limit) break;
    }
    return max(floor, prefix);
  }

  // The floor of the first `count` tokens from `floor` up.
  __device__ __noinline__ Key cut_by_count(Row row, Key floor, int count) {
    return cut(row, floor, count, [](float) { return Weight{1}; });
  }

  // Fills listed[0, count), for a count of at most kMaxListed and the vocabulary's size.
  __device__ void list_first(const Row& row, int count) {
    Key floor = bound_first(row, count);
    while (true) {
      for_each(row, floor, [&](Key key, float) {
        const int at = atomicAdd(&candidate_count_, 1);
        if (at < kMaxCandidates) candidates_[at] = key;
      });
      if (candidate_count_ <= kMaxCandidates) break;
      floor = cut_by_count(row, floor, count);  // The first tokens crowd into few groups.
      if (threadIdx.x == 0) candidate_count_ = 0;
    }
    rank_candidates(candidate_count_, [&](Key key, int rank) {
      if (rank < count) listed[rank] = key;
    });
  }

 private:
  static constexpr int kDigitBits = 11;
  static constexpr int kBins = 1 << kDigitBits;
  static constexpr int kMaxCandidates = 1024;
  static constexpr int kRankLanes = 4;
  static_assert(kKeyBits % kDigitBits == 0);

  __device__ void share(Key of_warp) {
    __syncthreads();
    if (threadIdx.x % kWarpSize == 0) of_warps_[threadIdx.x / kWarpSize] = of_warp;
    __syncthreads();
  }

  __device__ int find_groups(const Row& row, Key floor) {
    if (threadIdx.x == 0) group_count_ = 0;
    __syncthreads();
#pragma unroll 4
    for (int group = threadIdx.x; group < row.groups; group += kSearchThreads) {
      if (row.leaders[group] >= floor) groups_[atomicAdd(&group_count_, 1)] = group;
    }
    __syncthreads();
    return group_count_;
  }

  // Shared memory adds only 32 bits natively.
  __device__ void add_to_bin(int bin, Weight weight) {
    auto* halves = reinterpret_cast<uint32_t*>(&bins_[bin]);
    const auto low = static_cast<uint32_t>(weight);
    const uint32_t carry = atomicAdd(&halves[0], low) > ~low ? 1 : 0;
    const uint32_t high = static_cast<uint32_t>(weight >> 32) + carry;
    if (high != 0) atomicAdd(&halves[1], high);
  }

  // Calls found(key, the number of larger candidates) for each candidate.
  template <typename Found>
  __device__ void rank_candidates(int count, Found found) {
    constexpr int kPerWarp = kWarpSize / kRankLanes;
    const int lane = threadIdx.x % kWarpSize;
    for (int first = threadIdx.x / kWarpSize * kPerWarp; first < count;
         first += kSearchWarps * kPerWarp) {
      const int index = first + lane / kRankLanes;
      const Key key = candidates_[min(index, count - 1)];
      int rank = 0;
#pragma unroll 8
      for (int other = lane % kRankLanes; other < count; other += kRankLanes) {
        rank += candidates_[other] > key ? 1 : 0;
      }
      rank += __shfl_xor_sync(kAllLanes, rank, 1);
      rank += __shfl_xor_sync(kAllLanes, rank, 2);
      if (index < count && lane % kRankLanes == 0) found(key, rank);
    }
    __syncthreads();
  }

  // A floor with at least `count` tokens from it up, and seldom many more: the groups are dealt
  // into hands, and that many hands have a leader so high.
  __device__ Key bound_first(const Row& row, int count) {
    constexpr int kHands = kSearchThreads / kRankLanes;
    const int hand = threadIdx.x / kRankLanes;
    Key best = 0;
#pragma unroll 4
    for (int group = hand + threadIdx.x % kRankLanes * kHands; group < row.groups;
         group += kSearchThreads) {
      best = max(best, row.leaders[group]);
    }
    best = max(best, __shfl_xor_sync(kAllLanes, best, 1));
    best = max(best, __shfl_xor_sync(kAllLanes, best, 2));
    if (threadIdx.x % kRankLanes == 0) candidates_[hand] = best;
    if (threadIdx.x == 0) bound_ = candidate_count_ = 0;
    __syncthreads();
    rank_candidates(min(kHands, row.groups), [&](Key key, int rank) {
      if (rank == count - 1) bound_ = key;
    });
    return bound_;
  }

  Weight bins_[kBins];
  Key candidates_[kMaxCandidates];
  Key of_warps_[kSearchWarps];
  Key bound_;
  struct {
    int bin;
    Weight before;
    Weight weight;
  } crossing_;
  int candidate_count_;
  int group_count_;
  uint16_t groups_[kMaxGroups];
};

}  // namespace plait::cuda::sampling
