#include "ops/step.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/error.h"
#include "base/message.h"

namespace plait {
namespace {

void apply_patches(const StepHeader& header, const SlotTables& slots) {
  for (const StepPatch& patch : std::span(header.patches(), header.patch_count)) {
    std::copy_n(header.values() + patch.source, patch.count,
                slots.words(static_cast<SlotTable>(patch.table), patch.slot) + patch.first);
  }
}

int first_read(const SeqInfo& prompt) { return std::max(0, prompt.start - kPageTokens); }

}  // namespace

size_t StepWriter::bytes_for(size_t entries, size_t patches, size_t words) {
  return sizeof(StepHeader) + entries * sizeof(StepEntry) + patches * sizeof(StepPatch) +
         words * sizeof(int32_t);
}

void StepWriter::clear() {
  shape_ = {};
  prompts_.clear();
  snapshots_.clear();
  histories_.clear();
  reached_.clear();
  entries_.clear();
  patches_.clear();
  values_.clear();
}

void StepWriter::patch(SlotTable table, int slot, int first, std::span<const int32_t> values) {
  if (values.empty()) return;
  patches_.push_back({static_cast<int32_t>(table), slot, first, static_cast<int32_t>(values.size()),
                      static_cast<int32_t>(values_.size())});
  values_.insert(values_.end(), values.begin(), values.end());
}

void StepWriter::patch_settings(int slot, const SamplerSettings& settings) {
  using Words = std::array<int32_t, sizeof(SamplerSettings) / sizeof(int32_t)>;
  patch(SlotTable::kSettings, slot, 0, std::bit_cast<Words>(settings));
}

void StepWriter::add_generating(int slot, int rows, bool sampled) {
  PLAIT_CHECK(prompts_.empty());
  shape_.generating_seqs += 1;
  shape_.generating_rows += rows;
  add({slot, kAfterLastStep, rows, sampled ? 1 : 0});
}

void StepWriter::add_verifying(int slot, int drafts) {
  PLAIT_CHECK(prompts_.empty());
  shape_.generating_seqs += 1;
  shape_.generating_rows += 1 + drafts;
  shape_.depth = std::max(shape_.depth, drafts);
  shape_.draft_rows += drafts;
  add({slot, kAfterLastStep, 1 + drafts, 1 + drafts});
}

void StepWriter::add_prompt(int slot, int start, int rows, bool sampled, const int32_t* history) {
  PLAIT_CHECK(start % kPageTokens == 0);
  prompts_.push_back({.slot = slot, .start = start, .first_row = shape_.rows, .rows = rows});
  histories_.push_back(history);
  reached_.push_back(prompts_.back());
  add({slot, start, rows, sampled ? 1 : 0});
}

void StepWriter::add_reach(int start, int rows, int since) {
  const SeqInfo& prompt = prompts_.back();
  PLAIT_CHECK(rows > 0 && start >= prompt.start && start + rows <= prompt.start + prompt.rows);
  reached_.push_back({.slot = prompt.slot,
                      .start = start,
                      .first_row = prompt.first_row + start - prompt.start,
                      .rows = rows,
                      .since = since});
}

void StepWriter::add_snapshot(int row, int slot, std::span<const int32_t> blocks) {
  PLAIT_CHECK(row >= shape_.generating_rows && row < shape_.rows);
  snapshots_.push_back({row, slot});
  patch(SlotTable::kStateBlocks, slot, 0, blocks);
}

void StepWriter::add(const StepEntry& entry) {
  PLAIT_CHECK(entry.rows > 0);
  entries_.push_back(entry);
  shape_.seqs += 1;
  shape_.rows += entry.rows;
  shape_.samples += entry.sampled;
}

size_t StepWriter::write(std::span<std::byte> out) const {
  PLAIT_CHECK(bytes() <= out.size());
  const StepHeader header{static_cast<int32_t>(entries_.size()),
                          static_cast<int32_t>(patches_.size())};
  auto next = out.begin();
  for (const auto piece :
       {std::as_bytes(std::span<const StepHeader>(&header, 1)), std::as_bytes(std::span(entries_)),
        std::as_bytes(std::span(patches_)), std::as_bytes(std::span(values_))}) {
    next = std::copy(piece.begin(), piece.end(), next);
  }
  return bytes();
}

void StepWriter::save(Message& message) const {
  message.put(shape_, prompts_, snapshots_, reached_, entries_, patches_, values_);
  for (size_t i = 0; i < prompts_.size(); ++i) {
    const SeqInfo& prompt = prompts_[i];
    message.put(std::span(histories_[i], prompt.start + prompt.rows).subspan(first_read(prompt)));
  }
}

void StepWriter::load(Message& message, std::vector<std::vector<int32_t>>& histories) {
  message.get(shape_, prompts_, snapshots_, reached_, entries_, patches_, values_);
  histories_.clear();
  for (const SeqInfo& prompt : prompts_) {
    std::vector<int32_t>& history = histories.at(prompt.slot);
    history.resize(std::max<size_t>(history.size(), prompt.start + prompt.rows));
    message.fill(std::span(history).first(prompt.start + prompt.rows).subspan(first_read(prompt)));
    histories_.push_back(history.data());
  }
}

void adopt_step_on_host(const AdoptStepArgs& args) {
  const Batch& batch = *args.batch;
  apply_patches(*args.descriptor, batch.slots);
  for (const RowInfo& row : std::span(batch.rows, batch.shape.generating_rows)) {
    if (row.slot != kPaddingSlot) batch.slots.token(row.slot, row.position) = row.token;
  }
}

void begin_step_on_host(const BeginStepArgs& args) {
  const StepHeader& header = *args.descriptor;
  const Batch& batch = *args.batch;
  const SlotTables& slots = batch.slots;
  apply_patches(header, slots);
  int row = 0;
  int sample = 0;
  for (int seq = 0; seq < batch.shape.seqs; ++seq) {
    const bool padding = seq >= header.entry_count;
    const StepEntry entry = padding ? StepEntry{kPaddingSlot, 0, 1, 1} : header.entries()[seq];
    const int start = (batch.seqs[seq] = entry.begin(slots, row)).start;
    for (int position = start; position < start + entry.rows; ++position) {
      batch.rows[row++] = {entry.slot, position, padding ? 0 : slots.token(entry.slot, position),
                           seq};
    }
    for (int back = entry.sampled; back > 0; --back) batch.sample_rows[sample++] = row - back;
  }
  for (; row < batch.shape.rows; ++row) {
    batch.rows[row] = {kPaddingSlot, 0, 0, 0};
    batch.sample_rows[sample++] = row;
  }
  PLAIT_CHECK(row == batch.shape.rows && sample == batch.shape.samples);
}

}  // namespace plait
