// A step as ops see it: one flat, ragged batch of rows.
#pragma once

#include <cstdint>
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
// with one row, or several when it replays earlier tokens; they never start at position 0. Prompt
// chunks follow, and each starts on a multiple of kPageTokens.
//
// A step with only one-row generating sequences, all sampled, may be padded to a captured graph's
// size. A padding sequence has one row, with kPaddingSlot, position 0 and token 0. It must touch no
// state, and ops that mix positions give it zeros.
struct StepShape {
  int rows = 0;
  int seqs = 0;
  int generating_rows = 0;
  int generating_seqs = 0;
  int samples = 0;  // Sequences whose last row draws a token.
};

// Only `begin_step` writes the arrays, and it does not return the queue to other ops until they and
// the slot tables are complete, so a kernel may read them before its predecessor has finished.
struct Batch {
  StepShape shape;
  // On the host: seqs[generating_seqs...]. The lengths of generating sequences are not known there.
  std::span<const SeqInfo> prompts;

  RowInfo* rows = nullptr;         // [shape.rows]
  SeqInfo* seqs = nullptr;         // [shape.seqs]
  int32_t* sample_rows = nullptr;  // [shape.samples] Ascending row indices.
  SlotTables slots;
  std::span<const Snapshot> snapshots;  // On the host.

  // A slot, or kNoSnapshot.
  int32_t snapshot_after(int row) const {
    for (const Snapshot& snapshot : snapshots) {
      if (snapshot.row == row) return snapshot.slot;
    }
    return kNoSnapshot;
  }
};

}  // namespace plait
