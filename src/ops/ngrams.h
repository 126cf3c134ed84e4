// Engram's tables, whose rows are chosen by hashes of a position's last few tokens. They stay in
// host memory, as a rule in mapped files far larger than it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/tensor.h"
#include "ops/batch.h"
#include "ops/rounding.h"

namespace plait {

inline constexpr int kMostNgramTokens = 8;
inline constexpr int32_t kBeforeStart = -1;

struct NgramTable {
  std::shared_ptr<const std::byte> codes;   // E4M3 [rows, width]
  std::shared_ptr<const std::byte> scales;  // E8M0 [rows, width / 32]
  std::vector<uint64_t> multipliers;        // [order]
  std::vector<uint64_t> primes;             // [columns] How many rows each column has.
  std::vector<uint64_t> offsets;            // [columns] Where they begin.
};

// A position takes one row of each table for each column. There are `heads` columns for each n-gram
// of 2 to `order` tokens.
struct NgramLookup {
  int order = 0;
  int heads = 0;
  int width = 0;
  std::vector<int32_t> token_map;  // What is hashed in place of each token.
  int32_t pad_token = 0;           // In place of kBeforeStart.
  std::vector<NgramTable> tables;

  int columns() const { return (order - 1) * heads; }
  // Of all a position's rows of one table, as one vector.
  EntryFormat format() const { return {columns() * width, Rounding::kF8}; }

  // `tokens` are the position's own and the order − 1 before it, the newest first.
  uint64_t row_of(int table, int column, const int32_t* tokens) const;
  // Gathers such a vector, in the host's layout.
  void gather(int table, const int32_t* tokens, std::byte* entry) const;
  // Asks the system to read its rows, all at once, where they are not in memory.
  void page_in(int table, const int32_t* tokens) const;
};

// Those tokens, from a sequence's history.
PLAIT_HOST_DEVICE inline void last_tokens(const int32_t* history, int position, int count,
                                          int32_t* tokens) {
  for (int i = 0; i < count; ++i) tokens[i] = i <= position ? history[position - i] : kBeforeStart;
}

// Begins to bring the batch's rows of all tables to the device. Generating rows' tokens are known
// only there, so theirs are a late input: the device asks the host for them, and goes on with other
// ops.
struct StageNgramsArgs {
  const Batch* batch = nullptr;
  const NgramLookup* lookup = nullptr;  // It must outlive any graph that holds this op.
};

// Waits for one table's rows, and expands them. Padding rows get those of kBeforeStart alone. Each
// table must be taken once after they are staged, in order.
struct TakeNgramsArgs {
  const Batch* batch = nullptr;
  const NgramLookup* lookup = nullptr;
  int table = 0;
  Tensor out;  // [rows, columns · width]
  bool rounds = false;
};

}  // namespace plait
