// Attention over a window and some chosen records, in which one vector is both key and value for
// all heads. See ops/records.h for the terms. For each row, at position t:
//  1. u_t is kv, normalised and turned by t in FP32, and kept in the window's format.
//  2. Each head of q is turned by t, and rounded to its type.
//  3. Y is the u of the last `window` positions up to t, but of none before SeqInfo::since, and the
//     records that the selection names. With l_y = q·y / √kLatentWidth,
//     o = Σ exp(l_y)·y / (exp(sink) + Σ exp(l_y)). The exponentials may be rounded to BF16.
//  4. out is o, turned by −t.
//
// Where records are dealt, Y has only the rank's own, and the window's positions are dealt
// likewise. A sink may be −∞.
//
// A row's bits depend on its kind and on Y, as in ops/attention.h.
#pragma once

#include "ops/indexer.h"

namespace plait {

// A sequence's last u, with position p at p % entries().
struct WindowRing {
  static constexpr int kUnitEntries = 16;

  int window = 0;
  int drafts = 0;
  EntryFormat format;  // kF8, or not rounded.
  FixedState place;

  PLAIT_HOST_DEVICE int entries() const { return round_up(window + drafts, kUnitEntries); }
  StateDecl state() const {
    return {.kind = StateKind::kRing,
            .unit_bytes = size_t{kUnitEntries} * format.bytes(),
            .units = entries() / kUnitEntries};
  }

  PLAIT_HOST_DEVICE std::byte* entry(const SlotTables& slots, int slot, int position) const {
    const int index = position % entries();
    return slots.unit(place, slot, index / kUnitEntries) + index % kUnitEntries * format.bytes();
  }
};

struct PositionRange {
  int first = 0;
  int end = 0;
};

struct SparseAttentionArgs {
  const Batch* batch = nullptr;
  Tensor kv;  // [rows, kLatentWidth]
  Norm kv_norm;
  const float* frequencies = nullptr;
  WindowRing ring;
  // For a drafter's generating rows: each sees the `window` positions before its sequence's first
  // row, and all that sequence's rows. The ring is left as it is.
  bool whole_block = false;

  Tensor q;                      // [rows, heads · kLatentWidth]. Empty: only step 1.
  const float* sinks = nullptr;  // [heads], on the device.
  PagedEntries records;
  Tensor selection;  // I32 [rows, any], as ChooseEntriesArgs leaves it. Or empty.
  Tensor out;        // Like q, and apart from it.
  bool rounds = false;
  Tensor log_masses;  // Empty, or F32 [rows, heads]: the logarithm of the divisor in step 3.

  // The part of Y that is in the window.
  PLAIT_HOST_DEVICE PositionRange window_of(const RowInfo& row, const SeqInfo& seq) const {
    if (row.slot == kPaddingSlot) return {};
    const int first = (whole_block ? seq.start : row.position + 1) - ring.window;
    return {first > seq.since ? first : seq.since,
            whole_block ? seq.start + seq.rows : row.position + 1};
  }

  // What the ring holds of a sequence that has come to `end`, as far as a later row may want it.
  PLAIT_HOST_DEVICE PositionRange kept_at(const SeqInfo& seq, int end) const {
    const int first = end - ring.window - seq.drafts;
    return {first > seq.since ? first : seq.since, end};
  }
};

}  // namespace plait
