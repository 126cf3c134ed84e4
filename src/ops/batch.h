// A step as ops see it: one flat, ragged batch of rows.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "ops/slots.h"

namespace plait {

inline constexpr int32_t kPaddingSlot = -1;

struct alignas(16) RowInfo {
  int32_t slot;
  int32_t position;
  int32_t token;
  int32_t seq;  // Index into Batch::seqs.
};

struct alignas(16) SeqInfo {
  int32_t slot;
  int32_t start;  // The position of its first row.
  int32_t first_row;
  int32_t rows;
  // Tentative positions, which ops must be able to go on without. See ops/drafts.h.
  int32_t drafts = 0;    // The last so many, up to its end. They may reach back before `start`.
  int32_t recalled = 0;  // So many before `start` were left as drafts by the pass before.
  int32_t since = 0;     // In a narrowed batch: no row before this position has left any state.
};

// An op with ring or recurrent state also writes it to `slot`, as it stands after a prompt's `row`.
// That row ends a page, and a sequence with copies of that slot's blocks can go on from there.
struct Snapshot {
  int32_t row;
  int32_t slot;  // No sequence has it, and it has only state blocks.
};

inline constexpr int32_t kNoSnapshot = -1;

// All that host code may branch on.
//
// Sequences come in two kinds, which may use different arithmetic. Generating ones come first, each
// with one row, or several when it replays earlier tokens or verifies drafts; they never start at
// position 0. Prompt chunks follow, and each starts on a multiple of kPageTokens.
//
// A step with only generating sequences, and every row sampled, may be padded to a captured graph's
// size. A padding sequence has one row, with kPaddingSlot, position 0 and token 0. It must touch no
// state, and ops that mix positions give it zeros. With drafts there may also be such rows that
// belong to no sequence, and whose outputs are undefined.
struct StepShape {
  int rows = 0;
  int seqs = 0;
  int generating_rows = 0;
  int generating_seqs = 0;
  int samples = 0;     // Rows that draw a token.
  int depth = 0;       // The most drafts that a sequence may verify.
  int draft_rows = 0;  // Among the generating rows.

  PLAIT_HOST_DEVICE bool replays() const { return generating_rows > generating_seqs + draft_rows; }
};

// The ops that write the arrays, `begin_step` above all, do not return the queue to others until
// they and the slot tables are complete. So a kernel may read them before its predecessor has
// ended.
struct Batch {
  StepShape shape;
  // On the host: seqs[generating_seqs...]. The lengths of generating sequences are not known there.
  std::span<const SeqInfo> prompts;

  RowInfo* rows = nullptr;         // [shape.rows]
  SeqInfo* seqs = nullptr;         // [shape.seqs]
  int32_t* sample_rows = nullptr;  // [shape.samples] Ascending row indices.
  SlotTables slots;
  std::span<const Snapshot> snapshots;        // On the host.
  std::span<const int32_t* const> histories;  // On the host: each prompt's tokens, from position 0.
  // On the host: the runs of the prompts' rows that are within reach of something wanted (see
  // ModelInfo::reach), in order. Absent: the whole prompts.
  std::optional<std::span<const SeqInfo>> reached;

  // A slot, or kNoSnapshot.
  int32_t snapshot_after(int row) const {
    for (const Snapshot& snapshot : snapshots) {
      if (snapshot.row == row) return snapshot.slot;
    }
    return kNoSnapshot;
  }
};

}  // namespace plait
