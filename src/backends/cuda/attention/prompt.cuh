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

template <int kQueries>
class PromptBlock {
 public:
  // Number `index` of prompt_blocks(p). By whole warps.
  __device__ PromptBlock(const Params& p, unsigned index, unsigned count)
      : kv_head_(index % p.kv_heads), group_(p.group) {
    // Backwards, so that the longest blocks start first.
    const int block = (count - 1 - index) / p.kv_heads;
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
    if (p.fp8) {
      int pages = 0;
      for (int i = threadIdx.x % kWarpSize; i < chunk; i += kWarpSize) pages += pages_of(chunks[i]);
      first_widened_ = __reduce_add_sync(kAllLanes, pages);
    }
    first_ = (block - first_block_of(chunk)) * kQueries;
    count_ = min(kQueries, seq_.rows * group_ - first_);
  }

  __device__ bool holds(int query) const { return query < count_; }
  __device__ int kv_head() const { return kv_head_; }
  __device__ int pages() const { return position(kQueries - 1) / kPageTokens + 1; }

  // A page's tile of keys in BF16. Its values follow.
  template <int kDim>
  __device__ const std::byte* keys(const Params& p, int page) const {
    if (!p.fp8) return Tile<kDim>::keys(p, seq_.slot, page, kv_head_);
    return p.widened +
           int64_t{(first_widened_ + page) * p.kv_heads + kv_head_} * 2 * Tile<kDim>::kBytes;
  }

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
  int first_widened_ = 0;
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
      : p_(p),
        block_(block),
        first_(warp * kWarpQueries),
        scale_log2_(p.scale_log2 * p.key_scale(block.kv_head())) {
#pragma unroll
    for (int r = 0; r < 2; ++r) positions_[r] = block.position(query(r));
    first_masked_page_ = (block.position(first_) + 1) / kPageTokens;
  }

  // Normalises and rotates the queries into their rows of a tile. Waits for the previous kernel.
  __device__ void prepare_queries(std::byte* tile) const {
    using Lane = HeadLane<kDim>;
    constexpr int kAtOnce = kWarpSize / Lane::kLanes;
    constexpr int kRounds = kWarpQueries / kAtOnce;
    const Lane head_lane(p_.rope, lane_id());
    const auto weights = head_lane.weights(p_.q_norm);
    // Lane i does the divisions for query i.
    const int ours = first_ + lane_id() % kWarpQueries;
    const auto head =
        reinterpret_cast<uint64_t>(query_head<kDim>(p_, block_.row(ours), block_.head(ours)));
    const int position = block_.position(ours);
    const int first = lane_id() / Lane::kLanes;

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
        const int last = positions_[i / 2 % 2] - page * kPageTokens - lane_id() % 4 * 2;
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
      const float of_page = lane_max<4>(fmaxf(maxima[0], maxima[1])) * scale_log2_;
      const float greatest = of_page > maxima_[r] + kSlack ? of_page : maxima_[r];
      shrinks_[r] = exp2_fast(maxima_[r] - greatest);
      maxima_[r] = greatest;
      float sum = sums_[r] * shrinks_[r];
#pragma unroll
      for (int i = 0; i < kPageTokens / 4; ++i) {
        float& score = scores[i / 2 * 4 + 2 * r + i % 2];
        score = exp2_fast(fmaf(score, scale_log2_, -greatest));
        sum += score;
      }
      sums_[r] = sum;
    }
  }

  // True, but only known when all of the page's probabilities are.
  __device__ bool softmax_done() const { return __all_sync(kAllLanes, sums_[0] + sums_[1] != -1); }

  __device__ void rescale(Outputs& outputs) const {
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

  // Leaves the softmax so far in the warp's `fold` (runs.h), and starts an empty one.
  __device__ void set_aside(Outputs& outputs, float4* fold) {
    __stcg(fold + kDim / 8 * kWarpSize + lane_id(), {maxima_[0], maxima_[1], sums_[0], sums_[1]});
    maxima_[0] = maxima_[1] = kNoScore;
    sums_[0] = sums_[1] = 0;
#pragma unroll
    for (int n = 0; n < kDim / 8; ++n) {
      float* o = outputs + 4 * n;
      __stcg(fold + n * kWarpSize + lane_id(), {o[0], o[1], o[2], o[3]});
      o[0] = o[1] = o[2] = o[3] = 0;
    }
  }

  // Takes in what was set aside for the earlier pages.
  __device__ void fold_earlier(Outputs& outputs, const float4* fold) {
    const float4 stats = __ldcg(fold + kDim / 8 * kWarpSize + lane_id());
    float earlier[2];
    float later[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float theirs = r == 0 ? stats.x : stats.y;
      const float greatest = fmaxf(theirs, maxima_[r]);
      earlier[r] = exp2_fast(theirs - greatest);
      later[r] = exp2_fast(maxima_[r] - greatest);
      maxima_[r] = greatest;
      sums_[r] = fmaf(sums_[r], later[r], (r == 0 ? stats.z : stats.w) * earlier[r]);
    }
#pragma unroll
    for (int n = 0; n < kDim / 8; ++n) {
      const float4 part = __ldcg(fold + n * kWarpSize + lane_id());
      const float before[4] = {part.x, part.y, part.z, part.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        outputs[4 * n + i] = fmaf(outputs[4 * n + i], later[i / 2], before[i] * earlier[i / 2]);
      }
    }
  }

  // Divides by the sums, gates and writes.
  __device__ void finish(const Outputs& outputs) const {
    constexpr int kRuns = kDim / 32;  // Of eight adjacent dimensions: see page.cuh.
    const int first_dim = lane_id() % 4 * kPieceDims;
    const float value_scale = p_.value_scale(block_.kv_head());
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
      const float inverse_sum = reciprocal_fast(lane_sum<4>(sums_[r])) * value_scale;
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
  // Scores may exceed a query's "greatest" by this much. BF16 holds probabilities up to 2⁸ as well
  // as it does smaller ones, and few pages then need the outputs rescaled.
  static constexpr float kSlack = 8;
  // Finite, so that a run that is wholly masked gives zeros and not NaN.
  static constexpr float kNoScore = -0x1p126F;

  __device__ int query(int r) const { return first_ + lane_id() / 4 + 8 * r; }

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
  float scale_log2_;
  int first_masked_page_;
  int positions_[2];
  float maxima_[2] = {kNoScore, kNoScore};
  float sums_[2] = {};  // Over this lane's columns.
  float shrinks_[2];
};

}  // namespace plait::cuda::attn
