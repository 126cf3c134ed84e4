// The indexer, which chooses the records that a row attends to.
//
// Scores take memory for every row and record, so the last two ops work on a range of rows: row r
// of their tensors is the batch's row first_row + r.
#pragma once

#include "ops/collectives.h"
#include "ops/records.h"

namespace plait {

inline constexpr int32_t kNoEntry = -1;
inline constexpr int kMostIndexHeads = 64;
inline constexpr int kMostChosen = 4096;
inline constexpr int kMostMerged = 16384;

// In place: turns each head by the row's position, and rounds it as the keys are.
struct TurnQueriesArgs {
  const Batch* batch = nullptr;
  Tensor q;  // [rows, heads · kIndexWidth]
  const float* frequencies = nullptr;
  Rounding rounding = Rounding::kNone;  // Or kF4.
};

// The entries that a row may choose from, in ascending order: all that it sees, or only those in
// its candidate blocks. They are the rank's own, by the numbers that they have there. A block is
// whole rounds of the deal, so every rank has an equal share of it.
struct Eligible {
  const Batch* batch = nullptr;
  int first_row = 0;
  PagedEntries keys;
  Tensor blocks;  // I32 [n, kept], as ChooseEntriesArgs leaves them. Or empty.
  int block_size = 0;

  PLAIT_HOST_DEVICE int count(const RowInfo& row) const {
    const int visible = keys.visible(row);
    const int dropped = blocks.cols == 0 ? 0 : ceil_div(visible, block_size) - blocks.cols;
    return keys.deal.count(dropped > 0 ? visible - dropped * block_size : visible);
  }
  PLAIT_HOST_DEVICE int entry(int row, int index) const {
    if (blocks.cols == 0) return index;
    const int32_t* own = static_cast<const int32_t*>(blocks.data) + row * blocks.stride;
    const int share = block_size >> keys.deal.part_bits;
    return own[index / share] * share + index % share;
  }
};

// scores[r][i] = Σ_h weights[r][h] · max(0, q_h · key) / √(heads · kIndexWidth), in FP32, for the
// row's i-th eligible entry. The rest of the row is undefined, and so is all of a row that has no
// more than `enough` such entries.
struct ScoreEntriesArgs {
  Eligible eligible;
  Tensor q;        // [n, heads · kIndexWidth]
  Tensor weights;  // F32 [n, heads]
  int enough = 0;
  Tensor scores;  // F32 [n, at least each row's count]
};

// Writes a row's out.cols best eligible entries, ties to the lower one, in ascending order and
// followed by kNoEntry. They are distinct and eligible whatever the scores hold, and have the
// numbers that all ranks know them by.
//
// With `by_blocks`, it chooses among blocks of so many entries, each of which has its best entry's
// score, and always takes the last block. All visible entries must then be eligible.
struct ChooseEntriesArgs {
  Eligible eligible;
  Tensor scores;
  int by_blocks = 0;
  Tensor work;  // Like the scores, with undefined contents before and after.
  Tensor out;   // I32 [n, kept]
  // Empty, or F32 [n, kept]: their scores, with −∞ for NaN. That of the last block is undefined.
  Tensor merits;

  // The entries or blocks that it chooses among.
  PLAIT_HOST_DEVICE int count(const RowInfo& row) const {
    return by_blocks > 0 ? ceil_div(eligible.keys.visible(row), by_blocks) : eligible.count(row);
  }
  // The scores that each of those has on this rank.
  PLAIT_HOST_DEVICE int scores_each() const {
    return by_blocks > 0 ? by_blocks >> eligible.keys.deal.part_bits : 1;
  }
  PLAIT_HOST_DEVICE int id(int row, int index) const {
    return by_blocks > 0 ? index : eligible.keys.deal.global(eligible.entry(row, index));
  }
};

// From every rank's choice to the one that a single rank would have made. A block that several
// have chosen has the best of their merits.
struct MergeChoicesArgs {
  Eligible eligible;
  int by_blocks = 0;
  Stack ids;     // Each rank's `out`, with at most kMostMerged columns in all.
  Stack merits;  // And its `merits`.
  Tensor work;   // I32 [n, twice as many columns], with undefined contents before and after.
  Tensor out;
};

}  // namespace plait
