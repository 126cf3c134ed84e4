// The step's tables, and speculation's bookkeeping. Contracts: ops/step.h and ops/drafts.h.
#include "backends/xpu/sycl/kernels.h"
#include "backends/xpu/sycl/queue.h"

namespace plait::xpu {
namespace {

// By a whole work-group, which may then read the tables.
void apply_patches(Thread thread, const StepHeader& header, const SlotTables& slots) {
  if (header.patch_count > 0) {
    const StepPatch* patches = header.patches();
    const StepPatch& last = patches[header.patch_count - 1];
    for (int i = thread.index(); i < last.source + last.count; i += thread.count()) {
      const StepPatch& patch =
          patches[last_where(header.patch_count, [&](int p) { return patches[p].source <= i; })];
      slots.words(static_cast<SlotTable>(patch.table), patch.slot)[patch.first + i - patch.source] =
          header.values()[i];
    }
  }
  thread.barrier();
}

template <typename Args>
void run_each_sequence(Queue& queue, const Args& args) {
  queue.for_each(1, args.batch.shape.generating_seqs, [=](int, int seq) { args.run(seq); });
}

}  // namespace

void begin_step(Queue& queue, const BeginStepArgs& args) {
  queue.launch({}, kMostSubGroups, [header = args.descriptor, batch = *args.batch](Thread thread) {
    const StepShape& shape = batch.shape;
    apply_patches(thread, *header, batch.slots);
    int rows = 0;
    int samples = 0;
    for (int first = 0; first < shape.seqs; first += thread.count()) {
      const int seq = first + thread.index();
      const StepEntry entry = seq >= shape.seqs            ? StepEntry{}
                              : seq >= header->entry_count ? StepEntry{kPaddingSlot, 0, 1, 1}
                                                           : header->entries()[seq];
      const int row = thread.scan(entry.rows, rows);
      const int sample = thread.scan(entry.sampled, samples);
      if (seq < shape.seqs) batch.seqs[seq] = entry.begin(batch.slots, row);
      for (int i = 0; i < entry.sampled; ++i)
        batch.sample_rows[sample + i] = row + entry.rows - entry.sampled + i;
    }
    thread.barrier();
    for (int row = thread.index(); row < shape.rows; row += thread.count()) {
      if (row >= rows) {
        batch.rows[row] = {kPaddingSlot, 0, 0, 0};
        batch.sample_rows[samples + row - rows] = row;
        continue;
      }
      const int index =
          last_where(shape.seqs, [&](int i) { return batch.seqs[i].first_row <= row; });
      const SeqInfo& seq = batch.seqs[index];
      const int position = seq.start + row - seq.first_row;
      const int32_t token = seq.slot == kPaddingSlot ? 0 : batch.slots.token(seq.slot, position);
      batch.rows[row] = {seq.slot, position, token, index};
    }
  });
}

void adopt_step(Queue& queue, const AdoptStepArgs& args) {
  queue.launch({}, kMostSubGroups, [header = args.descriptor, batch = *args.batch](Thread thread) {
    apply_patches(thread, *header, batch.slots);
    for (int i = thread.index(); i < batch.shape.generating_rows; i += thread.count()) {
      const RowInfo row = batch.rows[i];
      if (row.slot != kPaddingSlot) batch.slots.token(row.slot, row.position) = row.token;
    }
  });
}

void begin_drafts(Queue& queue, const BeginDraftsArgs& args) { run_each_sequence(queue, args); }
void take_drafts(Queue& queue, const TakeDraftsArgs& args) { run_each_sequence(queue, args); }
void accept(Queue& queue, const AcceptArgs& args) { run_each_sequence(queue, args); }

void look_up(Queue& queue, const LookUpArgs& args) {
  queue.launch({args.batch.shape.generating_seqs}, kMostSubGroups, [=](Thread thread) {
    const SeqInfo seq = args.batch.seqs[thread.x()];
    if (seq.drafts == 0) return;
    uint64_t best = 0;
    for (int end = thread.index(); end < seq.start; end += thread.count())
      best = std::max(best, args.merit(seq, end));
    best = thread.max_group(best);
    if (thread.index() == 0) args.propose(seq, best);
  });
}

}  // namespace plait::xpu
