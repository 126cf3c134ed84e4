// Causal softmax attention over a paged cache.
//
// For each row, at position p:
//  1. If there are norms, each head of q and of k is normalised (ops/norm.h), without rounding.
//  2. For i < rope.pairs, with φ = float(p) · rope.frequencies[i] in FP32, the pair
//     (x[i], x[i + pairs]) of each head of q and k is rotated by φ and multiplied by
//     rope.magnitude. Then q and k are rounded to BF16.
//  3. k and v are stored at p. An FP8 cache holds E4M3(k · (1 / key scale)), which saturates, and
//     likewise v; every row then reads those times their scales, at its own position too.
//  4. Query head h reads KV head h / (heads / kv_heads): o = softmax(scale · q·Kᵀ)·V over positions
//     0..p. Probabilities may be rounded to BF16.
//  5. out = BF16(o), or BF16(o ⊙ sigmoid(gate)) when gated.
//
// A row's bits depend on its kind and on its own sequence up to p: not on how that was split into
// steps, on other sequences, or on what the pages hold beyond p (which may be NaN).
#pragma once

#include "base/tensor.h"
#include "ops/batch.h"
#include "ops/deal.h"
#include "ops/norm.h"

namespace plait {

struct AttentionShape {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  bool gated = false;                // Each head of q is head_dim queries, then head_dim gates.
  DType cache_dtype = DType::kBF16;  // Or kF8E4M3.

  StateDecl cache(const Deal& deal = {}) const {
    return {.kind = StateKind::kPaged,
            .spread = StateSpread::kSharded,
            .unit_bytes = size_of(cache_dtype) * 2 * kv_heads * head_dim,
            .ratio = deal.parts()};
  }
};

struct Rope {
  const float* frequencies = nullptr;  // [pairs], on the device.
  int pairs = 0;
  float magnitude = 1;
};

// What a drafter's rows see, in place of positions 0..p. Only for generating rows and a BF16 cache.
struct AttentionMask {
  int first = 0;             // Nothing before it. No row lies before it either.
  int window = 0;            // If not 0, nothing from p − window back.
  bool whole_block = false;  // Also the later rows of its sequence.

  PLAIT_HOST_DEVICE int first_seen(int position) const {
    return window > 0 && position - window >= first ? position - window + 1 : first;
  }
  PLAIT_HOST_DEVICE int last_seen(const RowInfo& row, const SeqInfo* seqs) const {
    return whole_block ? seqs[row.seq].start + seqs[row.seq].rows - 1 : row.position;
  }
};

// Inputs are BF16 and are left as they are. A back end refuses a shape that it has no kernel for
// with ConfigError, in dry runs too.
struct AttentionArgs {
  const Batch* batch = nullptr;
  AttentionShape shape;
  Tensor q;     // [rows, heads · head_dim], twice as wide when gated. Empty: only step 3.
  Tensor k;     // [rows, kv_heads · head_dim]
  Tensor v;     // [rows, kv_heads · head_dim]
  Norm q_norm;  // [head_dim]. Both have weights, or neither.
  Norm k_norm;
  Rope rope;
  float scale = 1;
  PagedState cache;
  Tensor out;  // BF16 [rows, heads · head_dim]
  // Of an FP8 cache, on the device: [kv_heads] for keys, then as many for values. Null: all are 1.
  const float* cache_scales = nullptr;
  AttentionMask mask;
};

// Attention over one rank's share of the positions of a single KV head, which only that rank
// stores. `out` is not gated, and is zero for a row that sees none of them. A page holds the key
// and then the value of each of its positions in turn.
struct PartialAttentionArgs {
  AttentionArgs whole;
  Deal deal;
  Tensor log_masses;  // F32 [rows, heads]: ln Σ exp(scale · q·k).

  // The key of the rank's own entry with that number.
  PLAIT_HOST_DEVICE std::byte* entry(const SlotTables& slots, int slot, int own) const {
    const int index = own & ((kPageTokens >> deal.part_bits) - 1);
    return slots.page(whole.cache, slot, (own << deal.part_bits) / kPageTokens) +
           index * 2 * vector_bytes();
  }
  PLAIT_HOST_DEVICE bool fp8() const { return whole.shape.cache_dtype == DType::kF8E4M3; }
  PLAIT_HOST_DEVICE int vector_bytes() const { return whole.shape.head_dim * (fp8() ? 1 : 2); }
  // Of keys for 0, and of values for 1.
  PLAIT_HOST_DEVICE float scale(int kind) const {
    return fp8() && whole.cache_scales != nullptr ? whole.cache_scales[kind] : 1.0F;
  }
};

}  // namespace plait
