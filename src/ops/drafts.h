// Speculation's bookkeeping, which stays on the device.
//
// A sequence that verifies brings its newest token, the anchor, and rows for some drafts. A drafter
// writes those to the history after the anchor, and `take_drafts` puts them in their rows. Each row
// then draws as it would alone, and `accept` keeps the drafts that equal the draws before them. So
// the history is right up to the next anchor, and whatever lies beyond it is overwritten later.
//
// Ops with ring or recurrent state log what SeqInfo::drafts marks, and apply it once a later pass
// recalls it as settled. No state is copied.
//
// Each struct's `run` does the work of one generating sequence, on any device.
#pragma once

#include <cstdint>

#include "ops/batch.h"

namespace plait {

inline constexpr int kMaxDrafts = 15;
// In the history: a drafter has nothing to propose from here on.
inline constexpr int32_t kNoDraft = -1;

// Derives the batch of a drafter's pass from the step's. It has the step's generating sequences,
// those with nothing to draft as padding, and every row is sampled.
struct BeginDraftsArgs {
  enum Kind : uint8_t {
    // A row for each sequence, `offset` after its anchor, which is to draw the next draft. All that
    // the passes of a step add to the state is tentative.
    kChain,
    // The step's generating rows, with `mask_token` in place of the drafts.
    kBlock,
  };

  Batch step;
  Batch batch;
  Kind kind = kChain;
  int offset = 0;
  int32_t mask_token = 0;
  int block = 0;  // For kBlock. If not 0, each sequence has so many rows, whatever its drafts.

  static StepShape shape_of(const StepShape& step, Kind kind, int block = 0) {
    const int seqs = step.generating_seqs;
    const int each = kind == kChain ? 1 : block;
    const int rows = each > 0 ? seqs * each : step.generating_rows;
    return {rows, seqs, rows, seqs, rows, each > 0 ? each - 1 : step.depth, rows - seqs};
  }

  PLAIT_HOST_DEVICE void run(int index) const {
    const SeqInfo seq = step.seqs[index];
    const bool drafts = offset < seq.drafts;
    const int each = kind == kChain ? 1 : block;
    const int first = each > 0 ? index * each : seq.first_row;
    const int rows = each > 0 ? each : 1 + seq.drafts;
    const int start = seq.start + offset;
    batch.seqs[index] = drafts ? SeqInfo{seq.slot,
                                         start,
                                         first,
                                         rows,
                                         seq.recalled + offset + rows,
                                         seq.recalled + offset}
                               : SeqInfo{kPaddingSlot, 0, first, 1};
    const bool last = index + 1 == batch.shape.seqs;
    const int end = last       ? batch.shape.rows
                    : each > 0 ? first + each
                               : step.seqs[index + 1].first_row;
    for (int i = 0; first + i < end; ++i) {
      batch.sample_rows[first + i] = first + i;
      batch.rows[first + i] =
          drafts && i < rows
              ? RowInfo{seq.slot, start + i,
                        i == 0 ? step.slots.token(seq.slot, start) : mask_token, index}
              : RowInfo{kPaddingSlot, 0, 0, index};
    }
  }
};

// What became of one generating sequence's drafts.
struct DraftOutcome {
  int32_t drafts[kMaxDrafts];  // NOLINT(modernize-avoid-c-arrays): kernels write it.
  int32_t count;               // These two come from `take_drafts`,
  int32_t accepted;            // and this from `accept`.
};

// Gives the draft rows their tokens. From the first kNoDraft on, a sequence's rows become padding.
struct TakeDraftsArgs {
  Batch batch;
  DraftOutcome* outcomes = nullptr;  // [shape.generating_seqs], on the device or pinned.

  PLAIT_HOST_DEVICE void run(int index) const {
    SeqInfo& seq = batch.seqs[index];
    int count = 0;
    for (int i = 1; i <= seq.drafts; ++i) {
      RowInfo& row = batch.rows[seq.first_row + i];
      const int32_t token = batch.slots.token(seq.slot, seq.start + i);
      if (token == kNoDraft || count + 1 < i) {
        row = {kPaddingSlot, 0, 0, index};
      } else {
        row.token = outcomes[index].drafts[count++] = token;
      }
    }
    seq.rows -= seq.drafts - count;
    seq.drafts = outcomes[index].count = count;
  }
};

// After `sample`: counts each sequence's leading drafts that the history still holds.
struct AcceptArgs {
  Batch batch;
  DraftOutcome* outcomes = nullptr;

  PLAIT_HOST_DEVICE void run(int index) const {
    const SeqInfo seq = batch.seqs[index];
    int accepted = 0;
    while (accepted < seq.drafts && batch.rows[seq.first_row + accepted + 1].token ==
                                        batch.slots.token(seq.slot, seq.start + accepted + 1)) {
      ++accepted;
    }
    outcomes[index].accepted = accepted;
    if (accepted > 0) batch.slots.accepted[seq.slot] = accepted;
  }
};

// Drafts by prompt lookup. Among the earlier places that end like the history, in at least `least`
// tokens and counting up to `most`, the longest match wins, and then the latest. The drafts are
// what followed it, and go on into themselves. Without a match they are kNoDraft.
struct LookUpArgs {
  Batch batch;
  int least = 0;
  int most = 0;

  // Of the place that ends at `end`, before the anchor. The greatest wins, and 0 is no match.
  PLAIT_HOST_DEVICE uint64_t merit(const SeqInfo& seq, int end) const {
    const int32_t* history = &batch.slots.token(seq.slot, 0);
    int length = 0;
    while (length < most && length <= end && history[end - length] == history[seq.start - length]) {
      ++length;
    }
    return length < least ? 0 : static_cast<uint64_t>(length) << 32 | end;
  }

  PLAIT_HOST_DEVICE void propose(const SeqInfo& seq, uint64_t best_merit) const {
    int32_t* history = &batch.slots.token(seq.slot, 0);
    const auto end = static_cast<int32_t>(best_merit);
    for (int i = 1; i <= seq.drafts; ++i) {
      history[seq.start + i] = best_merit == 0 ? kNoDraft : history[end + i];
    }
  }
};

}  // namespace plait
