// How the attention of generating rows is cut up, shared out and put together again.
//
// A row's pages are cut into at most kMaxSegments equal segments, by its position alone. Its result
// is defined as the fold of the segments' own softmaxes, first to last. Which block computes a
// segment, and which does the folding, then changes no bit.
//
// A unit is a row with up to kUnitHeads query heads of one KV head. The pages of all units form one
// list, which is cut into equal shares, one for each block; a segment goes to the share that its
// first page is in. A block folds as it goes while it holds a unit's start. So only a unit that
// crosses the end of a share needs the merge kernel and scratch, and each share has at most one.
#pragma once

#include "backends/cuda/attention/head.cuh"

namespace plait::cuda::attn {

inline constexpr int kMaxSegments = 64;
inline constexpr int kUnitHeads = 8;
inline constexpr int kLaunchRows = 256;  // More rows take several launches.

struct Segments {
  int pages = 0;  // None for a padding row.
  int pages_each = 1;

  Segments() = default;
  __device__ explicit Segments(int page_count)
      : pages(page_count), pages_each(ceil_div(max(page_count, 1), kMaxSegments)) {}

  // How many start before page `page`.
  __device__ int before(int page) const { return ceil_div(min(page, pages), pages_each); }
};

// The positions that a row sees. Its pages are numbered from the one that holds the first.
struct Sight {
  int first;
  int last;

  __device__ static Sight of(const Params& p, const RowInfo& row) {
    if (row.slot == kPaddingSlot) return {0, -1};
    return {p.mask.first_seen(row.position), p.mask.last_seen(row, p.seqs)};
  }
  __device__ int first_page() const { return first >> 6; }
  __device__ int pages() const { return (last >> 6) + 1 - first_page(); }
  static_assert(kPageTokens == 1 << 6);
};

struct GeneratingParams {
  Params op;
  int first_row;
  int rows;
  int units_per_kv_head;
  int shares;
  bool hopper;
  // By (share that holds the unit's start, segment, head). A folded run lies at its last segment.
  float2* partial_stats;  // The greatest score, and the sum of probabilities.
  float2* partial_outs;   // Each is head_dim / 2 pairs, in the order of a stored value.

  __host__ __device__ int units_per_row() const { return op.kv_heads * units_per_kv_head; }
  __device__ int kv_head(int unit) const { return unit / units_per_kv_head; }

  // The query head that is number `index` of a unit, or -1 if it has fewer.
  __device__ int head(int unit, int index) const {
    const int in_group = unit % units_per_kv_head * kUnitHeads + index;
    return in_group < op.group ? kv_head(unit) * op.group + in_group : -1;
  }

  __device__ int share_pages(int listed_pages) const {
    return ceil_div(max(listed_pages, 1), shares);
  }

  __device__ static int partial(int share, int segment, int head_index) {
    return (share * kMaxSegments + segment) * kUnitHeads + head_index;
  }
};

// A softmax over some of a row's keys, not yet divided by its sum, for kPairs pairs of one head.
template <int kPairs>
struct Partial {
  float max;
  float sum;
  float2 out[kPairs];

  // Folding this in changes nothing, not even the sign of a zero.
  __device__ static Partial empty() {
    Partial partial{.max = minus_infinity(), .sum = -0.0F};
#pragma unroll
    for (int i = 0; i < kPairs; ++i) partial.out[i] = {-0.0F, -0.0F};
    return partial;
  }

  __device__ void fold(const Partial& next) {
    const float greatest = fmaxf(max, next.max);
    const float ours = exp2_fast(max - greatest);
    const float theirs = exp2_fast(next.max - greatest);
    max = greatest;
    sum = fmaf(next.sum, theirs, sum * ours);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      out[i].x = fmaf(next.out[i].x, theirs, out[i].x * ours);
      out[i].y = fmaf(next.out[i].y, theirs, out[i].y * ours);
    }
  }

  __device__ uint32_t finish(int pair, float value_scale, bool gated, uint32_t gates) const {
    return finish_pair(out[pair].x, out[pair].y, reciprocal_fast(sum) * value_scale, gated, gates);
  }
};

void merge_segments(Queue& queue, const GeneratingParams& params);

}  // namespace plait::cuda::attn
