// What the two kernels for prompt rows have in common: all but their matrix products.
//
// A prompt chunk's (row, query head) pairs for one KV head are listed row by row, and a block takes
// a run of these queries. So any number of heads to a KV head fills a block, and its queries are at
// nearly the same position, which leaves little to mask.
//
// A query's softmax runs over its pages in order, and a page that is wholly masked changes no bit.
// So the result does not depend on which queries share its block.
#pragma once

#include "backends/cuda/attention/head.cuh"

namespace plait::cuda::attn {

inline constexpr int kWarpQueries = 16;

// Chunk i has the blocks from first_block(queries before it, i) on: enough, and at most one spare.
template <int kQueries>
__host__ __device__ constexpr int first_block(int queries_before, int chunk) {
  return queries_before / kQueries + chunk;
}

template <int kQueries>
dim3 prompt_grid(const Params& p) {
  const int queries = (p.step.rows - p.step.generating_rows) * p.group;
  return dim3(first_block<kQueries>(queries, p.step.seqs - p.step.generating_seqs) * p.kv_heads);
}

template <int kQueries>
class PromptBlock {
 public:
  // By whole warps.
  __device__ explicit PromptBlock(const Params& p)
      : kv_head_(blockIdx.x % p.kv_heads), group_(p.group) {
    // Backwards, so that the longest blocks start first.
    const int block = (gridDim.x - 1 - blockIdx.x) / p.kv_heads;
    const SeqInfo* chunks = p.seqs + p.step.generating_seqs;
    const int chunk_count = p.step.seqs - p.step.generating_seqs;
    const auto first_block_of = [&](int chunk) {
      return first_block<kQueries>((chunks[chunk].first_row - p.step.generating_rows) * group_,
                                   chunk);
    };
    int started = 0;
    for (int chunk = threadIdx.x % kWarpSize; chunk < chunk_count; chunk += kWarpSize) {
      started += first_block_of(chunk) <= block;
    }
    const int chunk = __reduce_add_sync(kAllLanes, started) - 1;
    seq_ = chunks[chunk];
    first_ = (block - first_block_of(chunk)) * kQueries;
    count_ = min(kQueries, seq_.rows * group_ - first_);
  }

  __device__ bool holds(int query) const { return query < count_; }
  __device__ int slot() const { return seq_.slot; }
  __device__ int kv_head() const { return kv_head_; }
  __device__ int pages() const { return position(kQueries - 1) / kPageTokens + 1; }

  // Queries past the chunk's end repeat its last one.
  __device__ int position(int query) const { return seq_.start + listed(query) / group_; }
  __device__ int row(int query) const { return seq_.first_row + listed(query) / group_; }
  __device__ int head(int query) const { return kv_head_ * group_ + listed(query) % group_; }

 private:
  __device__ int listed(int query) const { return first_ + min(query, count_ - 1); }

  int kv_head_;
  int group_;
  SeqInfo seq_;
  int first_;
  int count_;
};

// One warp's 16 queries. Scores and outputs lie as mma and wgmma both leave them: element
// 4n + 2r + c of a lane is query lane / 4 + 8r, column 8n + 2 · (lane % 4) + c.
template <int kDim, int kQueries>
class PromptWarp {
 public:
  using Scores = float[kPageTokens / 2];
  using Probabilities = uint32_t[kPageTokens / 16][4];
  using Outputs = float[kDim / 2];

  __device__ PromptWarp(const Params& p, const PromptBlock<kQueries>& block, int warp)
      : p_(p), block_(block), first_(warp * kWarpQueries) {
#pragma unroll
    for (int r = 0; r < 2; ++r) positions_[r] = block.position(query(r));
    first_masked_page_ = (block.position(first_) + 1) / kPageTokens;
  }

  // Normalises and rotates the queries into their rows of a tile. Waits for the previous kernel.
  __device__ void prepare_queries(std::byte* tile) const {
    using Lane = HeadLane<kDim>;
    constexpr int kAtOnce = kWarpSize / Lane::kLanes;
    constexpr int kRounds = kWarpQueries / kAtOnce;
    const Lane head_lane(p_.rope, lane());
    const auto weights = head_lane.weights(p_.q_norm);
    // Lane i does the divisions for query i.
    const int ours = first_ + lane() % kWarpQueries;
    const auto head =
        reinterpret_cast<uint64_t>(query_head<kDim>(p_, block_.row(ours), block_.head(ours)));
    const int position = block_.position(ours);
    const int first = lane() / Lane::kLanes;

    wait_for_previous();
    uint4 loaded[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      loaded[i] = head_lane.load(
          reinterpret_cast<const uint16_t*>(__shfl_sync(kAllLanes, head, first + i * kAtOnce)));
    }
    float inverse_norms[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) inverse_norms[i] = Lane::inverse_norm(loaded[i], weights);

    // The heads of a row share their rotation.
    const unsigned new_rows =
        __ballot_sync(kAllLanes, position != __shfl_up_sync(kAllLanes, position, kAtOnce));
    typename Lane::Rotation rotation;
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const int index = first + i * kAtOnce;
      if (i == 0 || (new_rows >> (i * kAtOnce)) % (1 << kAtOnce) != 0) {
        rotation = head_lane.rotation(__shfl_sync(kAllLanes, position, index));
      }
      head_lane.store(tile, first_ + index,
                      Lane::prepare(loaded[i], inverse_norms[i], weights, rotation));
    }
  }

  // Turns a page's scores into probabilities, in place. Follow it with rescale().
  __device__ void softmax(Scores& scores, int page) {
    if (page >= first_masked_page_) {
#pragma unroll
      for (int i = 0; i < kPageTokens / 2; ++i) {
        const int last = positions_[i / 2 % 2] - page * kPageTokens - lane() % 4 * 2;
        if (i / 4 * 8 + i % 2 > last) scores[i] = minus_infinity();
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float maxima[2] = {scores[2 * r], scores[2 * r + 1]};
#pragma unroll
      for (int i = 2; i < kPageTokens / 4; ++i) {
        maxima[i % 2] = fmaxf(maxima[i % 2], scores[i / 2 * 4 + 2 * r + i % 2]);
      }
      const float greatest =
          fmaxf(maxima_[r], lane_max<4>(fmaxf(maxima[0], maxima[1])) * p_.scale_log2);
      shrinks_[r] = exp2_fast(maxima_[r] - greatest);
      maxima_[r] = greatest;
      float sum = sums_[r] * shrinks_[r];
#pragma unroll
      for (int i = 0; i < kPageTokens / 4; ++i) {
        float& score = scores[i / 2 * 4 + 2 * r + i % 2];
        score = exp2_fast(fmaf(score, p_.scale_log2, -greatest));
        sum += score;
      }
      sums_[r] = sum;
    }
  }

  __device__ void rescale(Outputs& outputs) const {
    // After the first pages, most bring no new greatest score.
    if (__all_sync(kAllLanes, shrinks_[0] == 1 && shrinks_[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) outputs[i] *= shrinks_[i / 2 % 2];
  }

  __device__ static void pack(const Scores& scores, Probabilities& probabilities) {
#pragma unroll
    for (int i = 0; i < kPageTokens / 4; ++i) {
      probabilities[i / 4][i % 4] = pack_bf16(scores[2 * i], scores[2 * i + 1]);
    }
  }

  // Divides by the sums, gates and writes.
  __device__ void finish(const Outputs& outputs) const {
    constexpr int kRuns = kDim / 32;  // Of eight adjacent dimensions: see page.cuh.
    const int first_dim = lane() % 4 * kPieceDims;
    uint4 gates[2][kRuns] = {};
    if (p_.gated) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const uint16_t* from =
            query_head<kDim>(p_, block_.row(query(r)), block_.head(query(r))) + kDim + first_dim;
#pragma unroll
        for (int i = 0; i < kRuns; ++i)
          gates[r][i] = *reinterpret_cast<const uint4*>(from + 32 * i);
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float inverse_sum = reciprocal_fast(lane_sum<4>(sums_[r]));
      if (!block_.holds(query(r))) continue;
      uint16_t* out = p_.out[block_.row(query(r))] + block_.head(query(r)) * kDim + first_dim;
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        const auto pair = [&](int word, uint32_t gate_pair) {
          const int at = 16 * i + 4 * word + 2 * r;
          return finish_pair(outputs[at], outputs[at + 1], inverse_sum, p_.gated, gate_pair);
        };
        const uint4 g = gates[r][i];
        store_run(out + 32 * i, {pair(0, g.x), pair(1, g.y), pair(2, g.z), pair(3, g.w)});
      }
    }
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ int query(int r) const { return first_ + lane() / 4 + 8 * r; }

  __device__ static void store_run(uint16_t* to, uint4 run) {
    if (reinterpret_cast<uintptr_t>(to) % sizeof(run) == 0) {
      *reinterpret_cast<uint4*>(to) = run;
      return;
    }
    store_pair(to, run.x);
    store_pair(to + 2, run.y);
    store_pair(to + 4, run.z);
    store_pair(to + 6, run.w);
  }

  const Params& p_;
  const PromptBlock<kQueries>& block_;
  int first_;
  int first_masked_page_;
  int positions_[2];
  float maxima_[2] = {minus_infinity(), minus_infinity()};
  float sums_[2] = {};  // Over this lane's columns.
  float shrinks_[2];
};

}  // namespace plait::cuda::attn
