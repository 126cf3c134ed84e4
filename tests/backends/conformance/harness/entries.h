// What the cases of records, the indexer and sparse attention share.
#pragma once

#include "backends/conformance/harness/mixer.h"

namespace plait::conformance {

// Unless `turns`, they are zero, and turning is exact.
const float* frequencies(Rig& rig, bool turns = true);

// The epsilon is large enough to show.
Norm random_norm(Rig& rig, uint64_t seed, int width, float size = 1);

// BF16 rows whose groups reach every corner of ops/rounding.h: zeros, ranges below the least scale,
// subnormal codes, and values that lie on ties or on the top of a scale.
Grid awkward_values(uint64_t seed, int rows, int cols);

// Fills a row as choose_entries would, with a random choice among `count`.
void choose_randomly(Grid& chosen, int row, uint64_t seed, int count, bool takes_last = false);

// Short prompts around a page's end, and one of `longest`, with an answer longer than any ring.
// They run alone, chunked, padded, replayed and from snapshots.
Scenario entry_edges(int longest);
// As `speculating`, and with drafts that are withdrawn.
Scenario withdrawing(int drafts);

// A step whose rows stand at any positions, for ops that read nothing but Batch::rows.
class PlacedRows {
 public:
  // A step with padding runs from a graph.
  struct Layout {
    std::vector<int> generating;
    std::vector<PositionRange> prompts;
    int padding = 0;
  };

  PlacedRows(Rig& rig, const Layout& layout);

  const Batch& batch() const { return stage_.batch(); }
  // Of each row. Negative for padding.
  const std::vector<int>& positions() const { return positions_; }
  int rows() const { return static_cast<int>(positions_.size()); }
  RowNamer namer() const;

  // Only once.
  void run(const std::function<void()>& ops);

 private:
  Stage stage_;
  int padding_;
  std::vector<int> positions_;
};

// Calls work(first_row, rows) for runs of at most `most` rows, each of one kind, as a model does.
void for_each_slab(const Batch& batch, int most, const std::function<void(int, int)>& work);

}  // namespace plait::conformance
