#include "sim/fake_device.h"

#include <algorithm>

#include "base/error.h"
#include "base/hash.h"

namespace plait::sim {
namespace {

constexpr int32_t kGarbage = -7;

uint64_t entry_of(int position, int32_t token, bool in_prompt) {
  return keyed_bits(keyed_bits(position, token), in_prompt ? 1 : 0);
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
    sum += entry_of(position, tokens[position], position < prompt);
    if (position + 1 >= prompt) {
      answer.tokens.push_back(tokens.emplace_back(draw(sum, spec.settings)));
      if (std::count(spec.stop_tokens.begin(), spec.stop_tokens.end(), tokens.back()) > 0) break;
    } else if (spec.settings.prompt_logprobs != kNoLogprobs) {
      answer.prompt_scores.push_back(keyed_bits(sum, tokens[position + 1]));
    }
  }
  return answer;
}

FakeDevice::FakeDevice(const StepLimits& limits, int blocks)
    : limits_(limits),
      arena_(blocks * kPageTokens, kGarbage),
      lengths_(limits.seqs, kGarbage),
      tokens_(limits.seqs * (limits.length + 1), kGarbage),
      pages_(limits.seqs * limits.pages(), kGarbage),
      blocks_(limits.seqs * limits.state_blocks, kGarbage),
      settings_(limits.seqs),
      slots_{.lengths = lengths_.data(),
             .tokens = tokens_.data(),
             .pages = pages_.data(),
             .blocks = blocks_.data(),
             .settings = settings_.data(),
             .max_tokens = limits.length + 1,
             .max_pages = limits.pages(),
             .state_blocks = limits.state_blocks} {}

StepOutcome FakeDevice::run(const StepPlan& plan) {
  std::vector<std::byte> descriptor(limits_.descriptor_bytes());
  plan.descriptor.write(descriptor);
  for (const auto [from, to] : plan.copies) {
    std::copy_n(&arena_.at(from * kPageTokens), kPageTokens, &arena_.at(to * kPageTokens));
  }
  const StepShape& shape = plan.descriptor.shape();
  std::vector<RowInfo> rows(shape.rows);
  std::vector<SeqInfo> seqs(shape.seqs);
  std::vector<int32_t> sample_rows(shape.samples);
  const Batch batch{shape,       plan.descriptor.prompts(), rows.data(),
                    seqs.data(), sample_rows.data(),        slots_};
  begin_step_on_host({reinterpret_cast<const StepHeader*>(descriptor.data()), &batch});

  StepOutcome outcome;
  outcome.touched.resize(shape.seqs);
  std::vector<uint64_t> hidden;
  for (const RowInfo& row : rows) {
    hidden.push_back(run_row(row, row.seq >= shape.generating_seqs, outcome.touched[row.seq]));
    outcome.scores.push_back(keyed_bits(hidden.back(), slots_.token(row.slot, row.position + 1)));
  }
  for (const int32_t index : sample_rows) {
    const RowInfo& row = rows[index];
    outcome.draws.push_back(draw(hidden[index], settings_[row.slot]));
    slots_.token(row.slot, row.position + 1) = outcome.draws.back();
  }
  return outcome;
}

// The sum of a sequence's entries is kept in its pages, and again in each of its state blocks.
uint64_t FakeDevice::run_row(const RowInfo& row, bool in_prompt, std::set<BlockId>& touched) {
  PLAIT_CHECK(row.position < limits_.length && (in_prompt || row.position > 0));
  const auto block_at = [&](SlotTable table, int index) {
    const BlockId block = slots_.words(table, row.slot)[index];
    touched.insert(block);
    return &arena_.at(static_cast<size_t>(block) * kPageTokens);
  };
  const uint64_t entry = entry_of(row.position, row.token, in_prompt);
  block_at(SlotTable::kPages, row.position / kPageTokens)[row.position % kPageTokens] = entry;
  uint64_t sum = 0;
  for (int first = 0; first <= row.position; first += kPageTokens) {
    const uint64_t* page = block_at(SlotTable::kPages, first / kPageTokens);
    for (int i = 0; i < std::min(kPageTokens, row.position + 1 - first); ++i) sum += page[i];
  }
  uint64_t disagreement = 0;
  for (int i = 0; i < limits_.state_blocks; ++i) {
    uint64_t& state = *block_at(SlotTable::kStateBlocks, i);
    state = (row.position == 0 ? 0 : state) + entry;
    disagreement |= state ^ sum;
  }
  return sum ^ disagreement;
}

}  // namespace plait::sim
