// The window's part of sparse_attention: the entries of a step's own rows, and the rings.
#pragma once

#include "backends/cuda/queue.h"
#include "ops/sparse_attention.h"

namespace plait::cuda::sparse {

struct Windows {
  SparseAttentionArgs args;
  Batch batch;
  std::byte* fresh;  // An entry for each row.

  PLAIT_HOST_DEVICE std::byte* of_row(int row) const {
    return fresh + int64_t{row} * args.ring.format.bytes();
  }
  PLAIT_HOST_DEVICE const std::byte* at(const SeqInfo& seq, int position) const {
    return position >= seq.start ? of_row(seq.first_row + position - seq.start)
                                 : args.ring.entry(batch.slots, seq.slot, position);
  }
};

// These go before and after whatever reads the windows.
void make_entries(Queue& queue, const Windows& windows);
void keep_entries(Queue& queue, const Windows& windows);

}  // namespace plait::cuda::sparse
