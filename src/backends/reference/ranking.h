// A row of logits in order, for routing and sampling.
#pragma once

#include <algorithm>
#include <limits>
#include <numeric>

#include "backends/reference/arithmetic.h"

namespace plait::reference {

class Ranking {
 public:
  explicit Ranking(Vector logits) : logits_(std::move(logits)), order_(logits_.size()) {
    for (double& logit : logits_) {
      if (std::isnan(logit)) logit = -std::numeric_limits<double>::infinity();
    }
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::stable_sort(order_, [&](int a, int b) { return logits_[a] > logits_[b]; });
  }

  // Ids by descending logit, ties to the lower id.
  const std::vector<int>& order() const { return order_; }

  // NaN reads as −∞.
  double logit(int id) const { return logits_.at(id); }

  // logit − best logit, and 0 for the best even when that is infinite.
  double gap(int id) const {
    return logit(id) == logit(order_[0]) ? 0 : logit(id) - logit(order_[0]);
  }

  // Σ exp(gap) over the first `count` ids.
  double exp_sum(size_t count) const {
    double sum = 0;
    for (size_t i = 0; i < count; ++i) sum += std::exp(gap(order_[i]));
    return sum;
  }

 private:
  Vector logits_;
  std::vector<int> order_;
};

}  // namespace plait::reference
