// Records: a sequence's past in one vector for every `ratio` tokens, each with an index key.
//
// Entry j is complete at position (j + 1) · ratio − 1, and is visible from there on. To *turn* a
// vector by t is to rotate its last kTurnedPairs neighbouring pairs, pair i by float(t) ·
// frequencies[i].
#pragma once

#include "base/tensor.h"
#include "ops/batch.h"
#include "ops/deal.h"
#include "ops/norm.h"
#include "ops/rounding.h"

namespace plait {

inline constexpr int kLatentWidth = 512;
inline constexpr int kIndexWidth = 128;
inline constexpr int kTurnedPairs = 32;

// Records, in kN4, or index keys, in kF4. Either may be left unrounded. A rank's pages hold only
// its own entries, and `page` and `entry` take the numbers that they have there.
struct PagedEntries {
  EntryFormat format;
  int ratio = 1;  // 1 or 2.
  PagedState place;
  Deal deal;

  StateDecl state() const {
    return {.kind = StateKind::kPaged,
            .spread = StateSpread::kSharded,
            .unit_bytes = static_cast<size_t>(format.bytes()),
            .ratio = ratio * deal.parts()};
  }

  PLAIT_HOST_DEVICE int per_page() const { return kPageTokens >> (ratio - 1 + deal.part_bits); }
  // On all ranks. None for a padding row.
  PLAIT_HOST_DEVICE int visible(const RowInfo& row) const {
    return row.slot == kPaddingSlot ? 0 : (row.position + 1) >> (ratio - 1);
  }
  PLAIT_HOST_DEVICE bool completed_by(const RowInfo& row) const {
    return row.slot != kPaddingSlot && ((row.position + 1) & (ratio - 1)) == 0;
  }
  PLAIT_HOST_DEVICE std::byte* page(const SlotTables& slots, int slot, int entry) const {
    return slots.page(place, slot, (entry << deal.part_bits) * ratio / kPageTokens);
  }
  // For a page of whole entries, one after another.
  PLAIT_HOST_DEVICE std::byte* entry(const SlotTables& slots, int slot, int entry) const {
    return page(slots, slot, entry) + (entry & (per_page() - 1)) * format.bytes();
  }
};

// The inputs at a sequence's last even positions, each of which waits for the one after it. Prompts
// are cut only at even lengths, so a snapshot needs none.
struct OpenGroups {
  int drafts = 0;
  FixedState place;

  PLAIT_HOST_DEVICE int entries() const { return drafts / 2 + 1; }
  StateDecl state() const {
    return {.kind = StateKind::kRing,
            .unit_bytes = sizeof(float) * 2 * kLatentWidth,
            .units = entries()};
  }

  PLAIT_HOST_DEVICE float* entry(const SlotTables& slots, int slot, int position) const {
    return reinterpret_cast<float*>(slots.unit(place, slot, position / 2 % entries()));
  }
  // The first of the even positions that a sequence leaves in its state.
  PLAIT_HOST_DEVICE int first_kept(const SeqInfo& seq) const {
    const int first = seq.start + seq.rows - 1 - drafts;
    return round_up(first > seq.start ? first : seq.start, 2);
  }
};

// A row of x is kLatentWidth values, and with ratio 2 as many gates. For a row that completes a
// group, out is the normalised sum of the group's values, each weighted by the softmax of its gates
// across the group. Other rows get zeros.
struct PoolGroupsArgs {
  const Batch* batch = nullptr;
  int ratio = 1;
  Tensor x;         // F32 [rows, ratio · kLatentWidth]
  OpenGroups open;  // With ratio 2.
  Norm norm;
  Tensor out;  // [rows, kLatentWidth]
};

// Each row that completes one of the rank's entries stores it: x, normalised if the norm has
// weights, and turned by the position of the group's first token, all in FP32.
struct StoreEntriesArgs {
  const Batch* batch = nullptr;
  Tensor x;  // [rows, entries.format.width]
  Norm norm;
  const float* frequencies = nullptr;  // [kTurnedPairs], on the device.
  PagedEntries entries;
};

}  // namespace plait
