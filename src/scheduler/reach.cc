#include "scheduler/reach.h"

#include <algorithm>

namespace plait {

void DeepRun::plan(StepWriter& step, std::span<const int> positions, int first_output, int reach) {
  const SeqInfo chunk = step.prompts().back();
  const int chunk_end = chunk.start + chunk.rows;
  int first = chunk.start;  // Of the run's part in this chunk.
  const auto close = [&] {
    if (end_ > first) step.add_reach(first, end_ - first, since_);
  };
  const auto cover = [&](int from, int to) {
    from = std::max(from, chunk.start);
    to = std::min(to, chunk_end);
    if (from >= to) return;
    if (from > end_) {
      close();
      first = since_ = from;
    }
    end_ = std::max(end_, to);
  };

  step.clear_reach();
  for (const int position : positions) {
    if (position <= first_output) cover(position - reach, position);
  }
  cover(first_output + 1 - reach, chunk_end);
  close();
}

}  // namespace plait
