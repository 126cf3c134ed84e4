#include "models/narrowing.h"

namespace plait {
namespace {

void copy_rows(Backend& backend, Tensor from, Tensor to) {
  PLAIT_CHECK(from.stride == to.stride && from.dtype == to.dtype);
  if (from.empty() || from.rows == 0 || backend.scratch().measuring()) return;
  backend.device().copy(to.data, from.data, size_of(from.dtype) * from.stride * from.rows);
}

}  // namespace

Narrowing::Narrowing(const Batch& whole, Scratch::Scope& scope)
    : whole_(whole), batch_{.shape = whole.shape, .slots = whole.slots} {
  if (whole.prompts.empty()) return;
  StepShape& shape = batch_.shape;
  shape.rows = shape.generating_rows;
  shape.samples = 0;
  runs_.push_back({.rows = shape.rows});
  for (SeqInfo seq : whole.reached.value_or(whole.prompts)) {
    const Run& run = runs_.emplace_back(seq.first_row, shape.rows, seq.rows);
    for (const auto& [row, slot] : whole.snapshots) {
      const int offset = row - run.whole_row;
      if (offset >= 0 && offset < run.rows) snapshots_.push_back({run.narrowed_row + offset, slot});
    }
    seq.first_row = run.narrowed_row;
    prompts_.push_back(seq);
    shape.rows += seq.rows;
    needed_ |= seq.since > 0;
  }
  PLAIT_CHECK(snapshots_.size() == whole.snapshots.size());
  // A dry run goes the way that takes more.
  needed_ |= shape.rows < whole.shape.rows || !whole.reached;
  shape.seqs = shape.generating_seqs + static_cast<int>(prompts_.size());
  batch_.prompts = prompts_;
  batch_.snapshots = snapshots_;
  batch_.rows = scope.take_array<RowInfo>(whole.shape.rows);
  batch_.seqs = scope.take_array<SeqInfo>(whole.shape.rows);
}

void Narrowing::gather(Backend& backend, Tensor whole, Tensor narrowed) const {
  for (const Run& run : runs_) {
    copy_rows(backend, whole.row_range(run.whole_row, run.rows),
              narrowed.row_range(run.narrowed_row, run.rows));
  }
}

void Narrowing::scatter(Backend& backend, Tensor narrowed, Tensor whole) const {
  for (const Run& run : runs_) {
    copy_rows(backend, narrowed.row_range(run.narrowed_row, run.rows),
              whole.row_range(run.whole_row, run.rows));
  }
}

}  // namespace plait
