// A step's batch, cut down to its generating rows and those of Batch::reached.
#pragma once

#include <vector>

#include "models/pass.h"

namespace plait {

class Narrowing {
 public:
  // Takes scratch, and queues nothing.
  Narrowing(const Batch& whole, Scratch::Scope& scope);
  Narrowing(const Narrowing&) = delete;
  Narrowing& operator=(const Narrowing&) = delete;

  // False if the whole batch will do as it is.
  bool needed() const { return needed_; }
  const Batch& batch() const { return batch_; }

  // Fills the batch's arrays.
  void begin(Backend& backend) const { backend.narrow_step({&whole_, &batch_}); }
  // Between tensors of one stride, with a row for each row of either batch.
  void gather(Backend& backend, Tensor whole, Tensor narrowed) const;
  void scatter(Backend& backend, Tensor narrowed, Tensor whole) const;

 private:
  struct Run {
    int whole_row = 0;
    int narrowed_row = 0;
    int rows = 0;
  };

  const Batch& whole_;
  bool needed_ = false;
  std::vector<Run> runs_;
  std::vector<SeqInfo> prompts_;
  std::vector<Snapshot> snapshots_;
  Batch batch_;
};

}  // namespace plait
