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

  // A row that replays needs the keys of the rows before it, so they are all stored up front.
  // Otherwise each generating row stores its own.
  PLAIT_HOST_DEVICE bool replays() const { return step.generating_rows > step.generating_seqs; }
  PLAIT_HOST_DEVICE int first_stored_row() const { return replays() ? 0 : step.generating_rows; }
};

// Picks the instance of a kernel for a head size that attention() has accepted.
template <typename Kernel>
Kernel for_head_dim(int head_dim, Kernel for_64, Kernel for_128, Kernel for_256) {
  if (head_dim == 64) return for_64;
  return head_dim == 128 ? for_128 : for_256;
}

void store_rows(Queue& queue, const Params& params);
void attend_generating(Queue& queue, const Params& params);
void attend_prompts_mma(Queue& queue, const Params& params);
void attend_prompts_wgmma(Queue& queue, const Params& params);

}  // namespace plait::cuda::attn
