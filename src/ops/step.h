// The step descriptor: all that the host tells the device about a step, in one block without
// pointers. It is a StepHeader, the StepEntry array, the StepPatch array, then the patches' values.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ops/batch.h"

namespace plait {

class Message;

inline constexpr int32_t kAfterLastStep = -1;

struct StepEntry {
  int32_t slot;
  int32_t start;  // kAfterLastStep: where the device's own length says.
  int32_t rows;
  int32_t sampled;  // How many of the last rows draw a token. All but the first of them are drafts.

  // Also moves the slot on.
  PLAIT_HOST_DEVICE SeqInfo begin(const SlotTables& slots, int first_row) const {
    SeqInfo seq{slot, start, first_row, rows, sampled > 1 ? sampled - 1 : 0};
    if (slot == kPaddingSlot) return seq;
    if (start == kAfterLastStep) {
      seq.recalled = slots.accepted[slot];
      seq.start = slots.lengths[slot] + seq.recalled;
    }
    slots.lengths[slot] = seq.start + rows - seq.drafts;
    slots.accepted[slot] = 0;
    return seq;
  }
};

// Overwrites `count` words of a slot's row of a table, from word `first` on.
struct StepPatch {
  int32_t table;  // A SlotTable.
  int32_t slot;
  int32_t first;
  int32_t count;
  int32_t source;  // Index into the values, which lie in the order of the patches.
};

struct StepHeader {
  int32_t entry_count;
  int32_t patch_count;

  PLAIT_HOST_DEVICE const StepEntry* entries() const {
    return reinterpret_cast<const StepEntry*>(this + 1);
  }
  PLAIT_HOST_DEVICE const StepPatch* patches() const {
    return reinterpret_cast<const StepPatch*>(entries() + entry_count);
  }
  PLAIT_HOST_DEVICE const int32_t* values() const {
    return reinterpret_cast<const int32_t*>(patches() + patch_count);
  }
};

// Applies the patches, which must not overlap. Then fills batch.rows, seqs and sample_rows from the
// entries and the token history, pads them to batch.shape, and sets each sequence's length to its
// start plus its rows, less its drafts.
struct BeginStepArgs {
  const StepHeader* descriptor = nullptr;  // In device memory.
  const Batch* batch = nullptr;
};

// In place of `begin_step`, on a later stage of a pipeline, which has been sent batch.rows and
// seqs. Applies the patches, and then writes the generating rows' tokens to the history.
struct AdoptStepArgs {
  const StepHeader* descriptor = nullptr;
  const Batch* batch = nullptr;
};

// Fills the rows and seqs of a batch that has the generating sequences of `whole`, and its own
// prompts. Several of those may follow each other in one slot, and only the last leaves state
// there. It has no samples.
struct NarrowStepArgs {
  const Batch* whole = nullptr;
  const Batch* narrowed = nullptr;
};

// Builds descriptors on the host. It keeps its memory from one step to the next.
class StepWriter {
 public:
  // The size of a descriptor with these many entries, patches and patched words.
  static size_t bytes_for(size_t entries, size_t patches, size_t words);

  void clear();
  void patch(SlotTable table, int slot, int first, std::span<const int32_t> values);
  void patch_settings(int slot, const SamplerSettings& settings);

  // Generating sequences must be added before prompts.
  void add_generating(int slot, int rows, bool sampled);
  // One row, and then its drafts. All draw.
  void add_verifying(int slot, int drafts);
  // `history` is for Batch::histories, and must last until the step is launched.
  void add_prompt(int slot, int start, int rows, bool sampled, const int32_t* history = nullptr);
  // See Batch::reached: only the runs that are then added count for the last prompt.
  void clear_reach() { reached_.pop_back(); }
  void add_reach(int start, int rows, int since);
  // See Snapshot. `blocks` become the slot's.
  void add_snapshot(int row, int slot, std::span<const int32_t> blocks);

  const StepShape& shape() const { return shape_; }
  std::span<const SeqInfo> prompts() const { return prompts_; }
  std::span<const Snapshot> snapshots() const { return snapshots_; }
  std::span<const int32_t* const> histories() const { return histories_; }
  std::span<const SeqInfo> reached() const { return reached_; }
  std::span<const StepEntry> entries() const { return entries_; }
  std::span<const StepPatch> patches() const { return patches_; }
  std::span<const int32_t> values_of(const StepPatch& patch) const {
    return std::span(values_).subspan(patch.source, patch.count);
  }

  size_t bytes() const { return bytes_for(entries_.size(), patches_.size(), values_.size()); }
  // Returns the bytes written.
  size_t write(std::span<std::byte> out) const;

  // For another process, which gets as much of each prompt's history as ops may read: its rows, and
  // a page before them. That one keeps them in `histories`, by slot, each of which must have
  // reserved room for a whole sequence.
  void save(Message& message) const;
  void load(Message& message, std::vector<std::vector<int32_t>>& histories);

 private:
  void add(const StepEntry& entry);

  StepShape shape_;
  std::vector<SeqInfo> prompts_;
  std::vector<Snapshot> snapshots_;
  std::vector<const int32_t*> histories_;
  std::vector<SeqInfo> reached_;
  std::vector<StepEntry> entries_;
  std::vector<StepPatch> patches_;
  std::vector<int32_t> values_;
};

// For back ends whose memory is the host's.
void adopt_step_on_host(const AdoptStepArgs& args);
void begin_step_on_host(const BeginStepArgs& args);

}  // namespace plait
