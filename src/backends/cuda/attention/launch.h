// What attention's kernels are given, and the functions that queue them.
#pragma once

#include <cstdint>

#include "backends/cuda/queue.h"
#include "ops/attention.h"

namespace plait::cuda::attn {

// Rotated pairs come in multiples of this, so that a lane moves each half of its pairs at once.
inline constexpr int kPairsPerLane = 4;

template <typename T>
struct Rows {
  T* data;
  int64_t stride;

  PLAIT_HOST_DEVICE T* operator[](int row) const { return data + row * stride; }
};

// AttentionArgs, as a kernel takes them.
struct Params {
  const RowInfo* rows;
  const SeqInfo* seqs;
  StepShape step;
  SlotTables slots;
  PagedState cache;
  Rows<const uint16_t> q;
  Rows<const uint16_t> k;
  Rows<const uint16_t> v;
  Rows<uint16_t> out;
  Norm q_norm;
  Norm k_norm;
  Rope rope;
  int head_dim;
  int kv_heads;
  int group;  // Query heads to a KV head.
  bool gated;
  float scale_log2;  // Scores are kept as powers of two.
  bool fp8;
  const float* cache_scales;
  // With an FP8 cache, what the prompt kernels read in its place: the pages of each prompt in turn.
  std::byte* widened;
  AttentionMask mask;

  PLAIT_HOST_DEVICE float key_scale(int kv_head) const {
    return cache_scales == nullptr ? 1.0F : cache_scales[kv_head];
  }
  PLAIT_HOST_DEVICE float value_scale(int kv_head) const { return key_scale(kv_heads + kv_head); }

  // A row that follows another of its sequence needs that one's key, so they are all stored up
  // front. Otherwise each generating row stores its own as it attends.
  PLAIT_HOST_DEVICE bool stores_first() const {
    return step.generating_rows > step.generating_seqs || q.data == nullptr;
  }
  PLAIT_HOST_DEVICE int first_stored_row() const {
    return stores_first() ? 0 : step.generating_rows;
  }
};

// The pages that a prompt's rows attend to.
PLAIT_HOST_DEVICE inline int pages_of(const SeqInfo& prompt) {
  return ceil_div(prompt.start + prompt.rows, kPageTokens);
}

// Chunk i has the blocks from first_block(queries before it, i) on: enough, and at most one spare.
template <int kQueries>
PLAIT_HOST_DEVICE constexpr int first_block(int queries_before, int chunk) {
  return queries_before / kQueries + chunk;
}

// See prompt.cuh.
template <int kQueries>
int prompt_blocks(const Params& p) {
  const int queries = (p.step.rows - p.step.generating_rows) * p.group;
  return first_block<kQueries>(queries, p.step.seqs - p.step.generating_seqs) * p.kv_heads;
}

// Picks the instance of a kernel for a head size that attention() has accepted.
template <typename Kernel>
Kernel for_head_dim(int head_dim, Kernel for_64, Kernel for_128, Kernel for_256) {
  if (head_dim == 64) return for_64;
  return head_dim == 128 ? for_128 : for_256;
}

// Throws ConfigError.
void check_supported(const AttentionArgs& args);

void store_rows(Queue& queue, const Params& params);
void attend_generating(Queue& queue, const Params& params);
void widen_pages(Queue& queue, const Params& params, int pages);
void attend_prompts_mma(Queue& queue, const Params& params);

}  // namespace plait::cuda::attn
