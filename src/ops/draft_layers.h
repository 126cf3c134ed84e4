// The arithmetic that only drafters need. It can change how many drafts are accepted, and no
// output.
#pragma once

#include <bit>

#include "base/tensor.h"
#include "ops/batch.h"

namespace plait {

// The vectors of each page's last few positions: enough to go on after any of a step's drafts, and
// from the end of any cached page.
struct RecentRows {
  int width = 0;
  int entries = 0;  // In a page, with position p at p % entries.

  static RecentRows for_drafts(int width, int drafts) {
    return {width, static_cast<int>(std::bit_ceil(drafts + 2U))};
  }

  StateDecl state() const {
    return {.unit_bytes = size_of(DType::kBF16) * width, .ratio = kPageTokens / entries};
  }
};

// out[r] is the vector of the position before row r's: from x if the batch has it, and otherwise
// from the state. It is zero at position 0 and for padding. Then x's rows go to the state.
struct ShiftRowsArgs {
  const Batch* batch = nullptr;
  RecentRows shape;
  PagedState state;
  Tensor x;    // BF16 [rows, width]. Empty if each sequence has one row, and nothing is to be kept.
  Tensor out;  // Likewise, apart from x.

  PLAIT_HOST_DEVICE uint16_t* entry(const SlotTables& slots, int slot, int position) const {
    return reinterpret_cast<uint16_t*>(slots.page(state, slot, position / kPageTokens)) +
           position % shape.entries * shape.width;
  }

  // Whether no later row of the sequence takes this position's entry.
  PLAIT_HOST_DEVICE bool keeps(const SeqInfo& seq, int position) const {
    return position + shape.entries >= seq.start + seq.rows ||
           position % kPageTokens + shape.entries >= kPageTokens;
  }
};

// DFlash2's convolution along each sequence's rows, which are zero before its first. In FP32,
//   y[i][c] = Σ_j (base[j][c] + delta[i][j · width / group + c / group]) · x[i − j][c]
// and out = BF16(y), or BF16(out + y). Padding rows have only the first tap.
struct BlockConvArgs {
  const Batch* batch = nullptr;
  int taps = 0;
  int group = 0;
  const float* base = nullptr;  // [taps, width]
  Tensor delta;                 // BF16 [rows, taps · width / group]
  Tensor x;                     // BF16 [rows, width]
  Tensor out;                   // Likewise, apart from x.
  bool accumulate = false;
};

// From a drafter's own vocabulary to the target's: out[r][t] = x[r][sources[t]], or −∞ where that
// index is negative.
struct SpreadLogitsArgs {
  Tensor x;                          // F32
  const int32_t* sources = nullptr;  // [out.cols], on the device.
  Tensor out;                        // F32
};

// out += x
struct AddLogitsArgs {
  Tensor x;  // F32, like out.
  Tensor out;
};

inline constexpr int kMostCandidates = 64;

// DFlash2's selector, over a BeginDraftsArgs::kBlock batch. Each row after a sequence's first
// chooses its own position's token, in turn, among its `candidates` first (ops/sample.h), by
//   score(c) = logit(c) + Σ predecessor[the token before] ⊙ context ⊙ successor[c].
// At temperature 0 it takes the largest, and otherwise that of score / temperature + gumbel_noise.
// Ties go to the lower id. The tokens go to the history.
struct SelectDraftsArgs {
  const Batch* batch = nullptr;
  Tensor logits;                          // F32 [rows, vocabulary]
  Tensor context;                         // BF16 [rows, rank]
  const uint16_t* predecessor = nullptr;  // BF16 [vocabulary, rank], on the device.
  const uint16_t* successor = nullptr;
  int candidates = 0;
};

}  // namespace plait
