// Spans, summed by phase.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "trace/span.h"

namespace plait::trace {

// Of one rank's steps of one kind.
class PhaseTimes {
 public:
  // Takes those of `rank`, which are one step's.
  void add(std::span<const Span> spans, int rank);

  // In milliseconds a step.
  std::string line() const;
  std::vector<std::string> table(std::string_view title) const;

 private:
  using Sums = std::map<std::string, int64_t, std::less<>>;

  double ms(int64_t ns) const { return static_cast<double>(ns) / 1e6 / steps_; }

  int steps_ = 0;
  int64_t step_ns_ = 0;
  int64_t op_ns_ = 0;
  int64_t idle_ns_ = 0;
  Sums device_;
  Sums host_;
};

}  // namespace plait::trace
