// One of a drafter's own passes within a step, and the scratch that it holds.
#pragma once

#include "models/pass.h"

namespace plait {

class DraftPass {
 public:
  // `how` needs neither batch.
  DraftPass(const Pass& step, BeginDraftsArgs how)
      : scope_(step.backend.scratch()), pass_{step.backend, batch_, step.state} {
    const StepShape shape = BeginDraftsArgs::shape_of(step.batch.shape, how.kind, how.block);
    batch_ = {.shape = shape,
              .rows = scope_.take_array<RowInfo>(shape.rows),
              .seqs = scope_.take_array<SeqInfo>(shape.seqs),
              .sample_rows = scope_.take_array<int32_t>(shape.rows),
              .slots = step.batch.slots};
    how.step = step.batch;
    how.batch = batch_;
    step.backend.begin_drafts(how);
  }

  operator const Pass&() const { return pass_; }
  const Batch& batch() const { return batch_; }

  // With a row for each of the batch's.
  Tensor take(int cols, DType dtype = DType::kBF16) {
    return scope_.take(batch_.shape.rows, cols, dtype);
  }

  // Draws the tokens after the first rows as the target will, with the same noise: so a draft is
  // accepted nearly as often as the two distributions allow.
  void draw(Tensor logits) {
    Batch drawing = batch_;
    drawing.shape.samples = logits.rows;
    pass_.backend.sample({&drawing, logits, scope_.take_array<int32_t>(logits.rows)});
  }

 private:
  Scratch::Scope scope_;
  Batch batch_;
  Pass pass_;
};

}  // namespace plait
