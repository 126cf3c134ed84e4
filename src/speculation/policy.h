// How many drafts a step gets: the count that gives the most tokens a second, by the acceptance and
// the step times that were measured. No choice changes a bit of output, so timing may make it.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "ops/drafts.h"
#include "scheduler/plan.h"

namespace plait {

class DraftPolicy {
 public:
  // Unless it is `adaptive`, it gives the most that the limits allow.
  DraftPolicy(const StepLimits& limits, bool adaptive);

  int choose(int seqs) const;

  // For each sequence that had rows for drafts. Those that the drafter left empty count as
  // rejected.
  void note_outcome(int rows, int accepted);
  // For each step, with what `choose` was asked and said. Only steps that do no more are timed.
  void note_step(int seqs, int depth, std::optional<double> seconds);

 private:
  // Batches up to one size.
  struct Load {
    int seqs = 0;
    std::vector<double> seconds;  // For each of depths_ that the limits allow. 0 until measured.
    size_t last_timed = 0;
  };

  // Of a draft, once those before it are accepted. Old evidence keeps its mean and loses its
  // weight.
  struct Chance {
    double mean = 0.7;
    double weight = 1;
  };

  size_t load_of(int seqs) const;
  double seconds(const Load& load, size_t choice) const;
  double rate(const Load& load, size_t choice) const;
  size_t best(const Load& load) const;
  double loss(const Load& load, size_t choice) const;

  bool adaptive_;
  std::vector<int> depths_;
  std::vector<Load> loads_;
  std::array<Chance, kMaxDrafts> chances_;
  // The time that may be lost on trying the counts next to the best, which keeps estimates fresh.
  double credit_seconds_ = 0;
  bool tries_more_ = true;
};

}  // namespace plait
