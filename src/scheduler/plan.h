// One step, as the scheduler hands it to the runner.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/step.h"

namespace plait {

using SequenceId = uint64_t;

// What no step exceeds, and so what the runner's buffers are sized for.
struct StepLimits {
  int seqs = 0;
  int rows = 0;             // At least a page, and at least generating_rows.
  int generating_rows = 0;  // At least seqs. The rest is for replays.
  int length = 0;           // Of a sequence, in tokens.
  int state_blocks = 0;     // What each sequence holds beside its pages.

  int pages() const { return ceil_div(length, kPageTokens); }

  // A sequence brings at most one patch to each table. Its rows, and the token after them, are
  // patched in the step that runs them, and so are the pages that they reach.
  size_t descriptor_bytes() const {
    constexpr size_t kTables = 4;
    const size_t words_per_seq = 3 + state_blocks + sizeof(SamplerSettings) / sizeof(int32_t);
    return StepWriter::bytes_for(seqs, kTables * seqs,
                                 rows + rows / kPageTokens + words_per_seq * seqs);
  }
};

struct RowRange {
  int first = 0;
  int count = 0;
};

inline constexpr int kNoSample = -1;

// One sequence's part in a step.
struct StepMember {
  SequenceId id = 0;
  int sample = kNoSample;  // Which of the step's draws is its own.
  RowRange scored;         // Prompt rows whose next token is scored.
};

struct StepPlan {
  StepWriter descriptor;
  std::vector<StepMember> members;  // In the descriptor's order.
  bool scores_samples = false;      // Whether any draw needs its logprobs.
};

}  // namespace plait
