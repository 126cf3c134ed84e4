// What proposes tokens for a model to verify. See ops/drafts.h.
#pragma once

#include "models/pass.h"

namespace plait {

// Its state is declared with the model's, so it is cached, evicted and replayed with that.
class Drafter {
 public:
  virtual ~Drafter() = default;

  // Before the model's pass: writes SeqInfo::drafts tokens after each sequence's anchor.
  virtual void draft(const Pass& pass) const = 0;

  // After every pass of the model, with or without drafts: brings its own state up to date. `x` is
  // the last layer's output, and `taps` those of the layers that its config names; for DeepSeek,
  // their inputs.
  virtual void observe(const Pass& /*pass*/, Tensor /*x*/, Tensor /*taps*/) const {}
};

}  // namespace plait
