#include "sim/fake_device.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/error.h"
#include "base/hash.h"

namespace plait::sim {
namespace {

constexpr int32_t kGarbage = -7;

// The state of the upper layers: the unbroken run of positions that they have seen.
struct Seen {
  static constexpr int kWord = kMaxDrafts + 1;  // In the first state block.

  int32_t first = kGarbage;
  int32_t end = kGarbage;

  bool exact(int reach) const { return first == 0 || (first > 0 && end - first >= reach); }

  // What a run builds on. It may not count on rows that are missing.
  Seen entering(const SeqInfo& run, int reach) const {
    if (run.since == run.start) return {run.start, run.start};
    const bool there =
        end + run.recalled == run.start && first >= 0 && (first <= run.since || exact(reach));
    return there ? Seen{std::max(first, run.since), run.start} : Seen();
  }
};

uint64_t entry_of(uint64_t sum_before, int32_t token, bool in_prompt) {
  return keyed_bits(sum_before, 2 * token + (in_prompt ? 1 : 0));
}

int32_t draw(uint64_t hidden, const SamplerSettings& settings) {
  return static_cast<int32_t>(keyed_bits(hidden, settings.key) % kVocabulary);
}

}  // namespace

Answer answer_alone(const SequenceSpec& spec) {
  Answer answer;
  std::vector<int32_t> tokens = spec.prompt;
  const auto prompt = static_cast<int>(spec.prompt.size());
  uint64_t sum = 0;
  for (int position = 0; position + 1 < spec.max_length; ++position) {
    sum += entry_of(sum, tokens[position], position < prompt);
    if (position + 1 >= prompt) {
      answer.tokens.push_back(tokens.emplace_back(draw(sum, spec.settings)));
      if (std::count(spec.stop_tokens.begin(), spec.stop_tokens.end(), tokens.back()) > 0) break;
    } else if (spec.settings.prompt_logprobs != kNoLogprobs) {
      answer.prompt_scores.push_back(keyed_bits(sum, tokens[position + 1]));
    }
  }
  return answer;
}

FakeDevice::FakeDevice(const StepLimits& limits, int blocks, int host_blocks)
    : limits_(limits),
      memory_{{std::vector<uint64_t>(blocks * kPageTokens, kGarbage),
               std::vector<uint64_t>(host_blocks * kPageTokens, kGarbage)}},
      lengths_(limits.seqs, kGarbage),
      accepted_(limits.seqs, kGarbage),
      tokens_(limits.seqs * (limits.length + 1), kGarbage),
      pages_(limits.seqs * limits.pages(), kGarbage),
      blocks_((limits.seqs + limits.snapshots()) * limits.state_blocks, kGarbage),
      settings_(limits.seqs),
      slots_{.lengths = lengths_.data(),
             .accepted = accepted_.data(),
             .tokens = tokens_.data(),
             .pages = pages_.data(),
             .blocks = blocks_.data(),
             .settings = settings_.data(),
             .max_tokens = limits.length + 1,
             .max_pages = limits.pages(),
             .state_blocks = limits.state_blocks},
      descriptor_(limits.descriptor_bytes()) {}

void FakeDevice::copy(Tier from, Tier to, std::span<const BlockCopy> copies) {
  for (const BlockCopy& copy : copies) {
    std::copy_n(&memory_[from].at(copy.from * kPageTokens), kPageTokens,
                &memory_[to].at(copy.to * kPageTokens));
  }
}

StepOutcome FakeDevice::run(const StepPlan& plan, std::span<const Snapshot> snapshots,
                            const Guess& guess) {
  plan.descriptor.write(descriptor_);
  copy(Tier::kDevice, Tier::kDevice, plan.copies);
  const StepShape& shape = plan.descriptor.shape();
  std::vector<RowInfo> rows(shape.rows);
  std::vector<SeqInfo> seqs(shape.seqs);
  std::vector<int32_t> sample_rows(shape.samples);
  const Batch batch{shape,
                    plan.descriptor.prompts(),
                    rows.data(),
                    seqs.data(),
                    sample_rows.data(),
                    slots_,
                    snapshots,
                    {},
                    plan.descriptor.reached()};
  begin_step_on_host({reinterpret_cast<const StepHeader*>(descriptor_.data()), &batch});
  StepOutcome outcome;
  outcome.drafts.resize(shape.depth > 0 ? shape.generating_seqs : 0);
  for (int index = 0; index < std::ssize(outcome.drafts); ++index) {
    const SeqInfo seq = seqs[index];
    for (int position = seq.start + 1; position <= seq.start + seq.drafts; ++position) {
      slots_.token(seq.slot, position) = guess(settings_[seq.slot].key, position);
    }
    TakeDraftsArgs{batch, outcome.drafts.data()}.run(index);
  }

  // Backwards, since no sequence may rely on what another writes in the same step.
  std::vector<uint64_t> hidden(shape.rows);
  for (int seq = shape.seqs - 1; seq >= 0; --seq) {
    run_sequence(batch, seq, hidden);
    if (limits_.reach > 0) run_upper_layers(batch, seq, hidden);
  }
  for (int i = 0; i < shape.rows; ++i) {
    const RowInfo& row = rows[i];
    const bool padding = row.slot == kPaddingSlot;
    outcome.scores.push_back(
        padding ? 0 : keyed_bits(hidden[i], slots_.token(row.slot, row.position + 1)));
  }
  for (const int32_t index : sample_rows) {
    const RowInfo& row = rows[index];
    int32_t& token = outcome.draws.emplace_back(kGarbage);
    if (row.slot == kPaddingSlot) continue;
    slots_.token(row.slot, row.position + 1) = token = draw(hidden[index], settings_[row.slot]);
  }
  for (int index = 0; index < std::ssize(outcome.drafts); ++index) {
    AcceptArgs{batch, outcome.drafts.data()}.run(index);
  }
  return outcome;
}

uint64_t* FakeDevice::block(SlotTable table, int slot, int index) {
  return &memory_[Tier::kDevice].at(static_cast<size_t>(slots_.words(table, slot)[index]) *
                                    kPageTokens);
}

// The sum of a sequence's entries is kept in its pages, and again in each of its state blocks.
// There word 0 has it up to the anchor, and word i up to draft i.
void FakeDevice::run_sequence(const Batch& batch, int index, std::span<uint64_t> hidden) {
  const SeqInfo& seq = batch.seqs[index];
  const bool in_prompt = index >= batch.shape.generating_seqs;
  PLAIT_CHECK(seq.start + seq.rows <= limits_.length && (in_prompt || seq.start > 0));
  uint64_t sum = 0;
  for (int first = 0; first < seq.start; first += kPageTokens) {
    const uint64_t* page = block(SlotTable::kPages, seq.slot, first / kPageTokens);
    sum = std::accumulate(page, page + std::min(kPageTokens, seq.start - first), sum);
  }
  for (int row = seq.first_row; row < seq.first_row + seq.rows; ++row) {
    const int position = batch.rows[row].position;
    const uint64_t entry = entry_of(sum, batch.rows[row].token, in_prompt);
    block(SlotTable::kPages, seq.slot, position / kPageTokens)[position % kPageTokens] = entry;
    sum += entry;
    uint64_t disagreement = 0;
    for (int i = 0; i < limits_.state_blocks; ++i) {
      uint64_t* words = block(SlotTable::kStateBlocks, seq.slot, i);
      const int draft = std::max(0, position + 1 + seq.drafts - seq.start - seq.rows);
      const uint64_t before = words[position == seq.start ? seq.recalled : std::max(0, draft - 1)];
      const uint64_t state = words[draft] = (position == 0 ? i : before) + entry;
      disagreement |= state ^ (sum + i);
      if (const int32_t snapshot = batch.snapshot_after(row); snapshot != kNoSnapshot) {
        PLAIT_CHECK(snapshot >= limits_.seqs && snapshot < limits_.seqs + limits_.snapshots());
        *block(SlotTable::kStateBlocks, snapshot, i) = state;
      }
    }
    hidden[row] = sum ^ disagreement;
  }
}

// They spoil every row whose output they cannot make exact.
void FakeDevice::run_upper_layers(const Batch& batch, int index, std::span<uint64_t> hidden) {
  const SeqInfo& seq = batch.seqs[index];
  const auto state_of = [&](int slot) -> uint64_t& {
    return block(SlotTable::kStateBlocks, slot, 0)[Seen::kWord];
  };
  const auto before = std::bit_cast<Seen>(state_of(seq.slot));
  std::vector<Seen> after_row(seq.rows);
  int next_row = seq.first_row;
  for (const SeqInfo& run :
       index < batch.shape.generating_seqs ? std::span(&seq, 1) : *batch.reached) {
    if (run.slot != seq.slot) continue;
    PLAIT_CHECK(run.first_row >= next_row &&
                run.first_row - seq.first_row == run.start - seq.start);
    next_row = run.first_row + run.rows;
    Seen seen = before.entering(run, limits_.reach);
    for (int i = 0; i < run.rows; ++i) {
      ++seen.end;
      after_row.at(run.start - seq.start + i) = seen;
    }
    seen.end -= run.drafts;
    state_of(seq.slot) = std::bit_cast<uint64_t>(seen);
  }
  for (int i = 0; i < seq.rows; ++i) {
    const bool exact = after_row[i].exact(limits_.reach);
    if (!exact) hidden[seq.first_row + i] = ~hidden[seq.first_row + i];
    if (const int32_t snapshot = batch.snapshot_after(seq.first_row + i); snapshot != kNoSnapshot) {
      state_of(snapshot) = std::bit_cast<uint64_t>(exact ? after_row[i] : Seen());
    }
  }
}

}  // namespace plait::sim
