// One step, as the scheduler hands it to the runner.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/device.h"
#include "ops/step.h"
#include "scheduler/spec.h"

namespace plait {

// What no step exceeds, and so what the runner's buffers are sized for.
struct StepLimits {
  int seqs = 0;
  int rows = 0;                  // At least a page, and at least generating_rows.
  int generating_rows = 0;       // At least seqs. The rest is for replays and drafts.
  int length = 0;                // Of a sequence, in tokens.
  int state_blocks = 0;          // What each sequence holds beside its pages.
  int64_t attention_parity = 0;  // ModelInfo's. 0 counts all rows alike.
  int drafts = 0;                // Of a sequence.
  int reach = 0;                 // ModelInfo's.
  int stages = 1;                // Of the pipeline, which holds as many steps.

  // Each needs a row of logits, so a step has only so many.
  int draft_rows() const { return std::min(seqs * drafts, 256); }
  int samples() const { return seqs + draft_rows(); }
  // Whether so many sequences can all have so many drafts.
  bool allows(int count, int depth) const {
    return depth <= drafts && count * depth <= draft_rows() &&
           count * (1 + depth) <= generating_rows;
  }

  int pages() const { return ceil_div(length, kPageTokens); }

  // Of a step. Each has a slot of its own, after those of the sequences, until the step has ended.
  int snapshots() const { return rows / kPageTokens; }
  int first_snapshot_slot(uint64_t step) const {
    return seqs + static_cast<int>(step % stages) * snapshots();
  }
  int slots() const { return seqs + stages * snapshots(); }

  // What the sequences that resume from the cache may bring to a step, in tokens and pages.
  int inherited_words() const { return 4 * (length + pages()); }

  // Beside that, a sequence brings at most one patch to each table. Its rows, and the token after
  // them, are patched in the step that runs them, and so are the pages that they reach.
  size_t descriptor_bytes() const {
    constexpr size_t kPatches = 6;
    const size_t words_per_seq = 5 + state_blocks + sizeof(SamplerSettings) / sizeof(int32_t);
    return StepWriter::bytes_for(seqs, kPatches * seqs + snapshots(),
                                 inherited_words() + rows + rows / kPageTokens +
                                     words_per_seq * seqs + state_blocks * snapshots());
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
  int drafts = 0;          // The rows that it has for them. Their draws follow.
  RowRange scored;         // Prompt rows whose next token is scored.
  RowRange pooled;         // Prompt rows whose hidden states are wanted.
};

// A token that takes the place of the device's own, when a trace is replayed.
struct ForcedToken {
  int32_t slot = 0;
  int32_t position = 0;
  int32_t token = 0;
};

// What is asked of the back ends that watch (trace/watcher.h). The scheduler leaves it alone.
struct StepWatch {
  bool reports = false;         // Without it, they do not hear of the step.
  std::vector<uint8_t> traced;  // By member.
  bool checked = false;         // For values that are not finite.
  bool timed = false;           // For either of the next two.
  int timeline = 0;             // Which, counting from 1.
  bool logged = false;
  bool after_pause = false;  // There was no request before it.
  std::vector<ForcedToken> forced_drafts;
  std::vector<ForcedToken> forced_draws;

  bool traces() const { return std::ranges::count(traced, 1) > 0; }
  bool has_news() const { return checked || timed || traces(); }
};

struct StepPlan {
  uint64_t number = 0;
  StepWriter descriptor;
  std::vector<StepMember> members;  // In the descriptor's order.
  bool scores_samples = false;      // Whether any draw needs its logprobs.
  bool steered = false;             // Whether any draw needs ops/steer.h.
  std::vector<BlockCopy> copies;    // To be made first.
  bool needs_all_logits = false;    // Whether any draw looks beyond ops/best_logits.h.
  StepWatch watch;
};

}  // namespace plait
