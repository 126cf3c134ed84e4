// A drafter's attention. Its keys and values follow from the target's outputs alone, so the rows
// that it only observes need no queries. Its cache is BF16.
#pragma once

#include <optional>
#include <string>

#include "models/layers/attention_core.h"

namespace plait {

class DraftAttention {
 public:
  DraftAttention(ModelBuilder& builder, const std::string& module, int inputs, Rope rope,
                 AttentionMask mask);

  // Each takes x through `norm` first, if there is one.
  void store(const Pass& pass, Tensor x, std::optional<Norm> norm) const;
  // The result is for output(), and lies in `scope`.
  Tensor attend(const Pass& pass, Scratch::Scope& scope, Tensor x, std::optional<Norm> norm) const;

  const OutputProjection& output() const { return output_; }

 private:
  AttentionCore core_;
  InputProjection queries_;
  InputProjection keys_and_values_;
  OutputProjection output_;
};

}  // namespace plait
