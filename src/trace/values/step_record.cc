#include "trace/values/step_record.h"

#include <algorithm>
#include <cmath>

#include "base/json.h"
#include "ops/best_logits.h"

namespace plait::trace {
namespace {

constexpr size_t kTopLogits = 5;

std::string line_of(const Json& record) {
  return record.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

const char* kind_of(const StepEntry& entry) {
  if (entry.start != kAfterLastStep) return "prompt";
  if (entry.sampled > 1) return "verify";
  return entry.rows == entry.sampled ? "decode" : "replay";
}

void describe_prompt(const StepWriter& descriptor, const SeqInfo& seq, SlotMirror& slots,
                     Json& record) {
  for (const auto [row, slot] : descriptor.snapshots()) {
    if (row < seq.first_row || row >= seq.first_row + seq.rows) continue;
    record["snapshots"].push_back({{"length", seq.start + row + 1 - seq.first_row},
                                   {"slot", slot},
                                   {"state_blocks", slots[slot].state_blocks}});
  }
  Json reach = Json::array();
  for (const SeqInfo& run : descriptor.reached()) {
    if (run.slot == seq.slot) reach.push_back({run.start, run.rows, run.since});
  }
  if (reach != Json::array({{seq.start, seq.rows, 0}})) record["reach"] = reach;
}

Json describe_steering(const SteeringRow& row, int mask_words) {
  const Steering& steering = row.steering;
  Json record{{"prompt_length", steering.prompt_length},
              {"repetition", steering.repetition},
              {"frequency", steering.frequency},
              {"presence", steering.presence}};
  // JSON has no −∞, so that becomes null.
  for (const auto [token, bias] : std::span(row.biases, steering.bias_count))
    record["biases"].push_back({token, bias});
  if (steering.mask == MaskKind::kNone) return record;
  std::string mask;
  for (const uint32_t word : std::span(row.mask, mask_words)) mask += str("{:08x}", word);
  record[steering.mask == MaskKind::kGrammar ? "grammar" : "allowed"] = mask;
  return record;
}

Json top_of(std::span<const TokenLogit> list) {
  std::vector<TokenLogit> best;
  std::ranges::copy_if(list, std::back_inserter(best), [](const TokenLogit& item) {
    return item.token >= 0 && item.logit > -INFINITY;
  });
  std::ranges::stable_sort(best, std::greater(), &TokenLogit::logit);
  best.resize(std::min(best.size(), kTopLogits));
  Json top = Json::array();
  for (const auto [token, logit] : best) top.push_back({token, logit});
  return top;
}

}  // namespace

void SlotMirror::apply(const StepWriter& descriptor) {
  for (const StepPatch& patch : descriptor.patches()) {
    const auto table = static_cast<SlotTable>(patch.table);
    if (table != SlotTable::kPages && table != SlotTable::kStateBlocks) continue;
    Slot& slot = slots_[patch.slot];
    std::vector<int32_t>& row = table == SlotTable::kPages ? slot.pages : slot.state_blocks;
    row.resize(patch.first);  // Patches only ever add to a row, or begin it anew.
    std::ranges::copy(descriptor.values_of(patch), std::back_inserter(row));
  }
}

// Calls visit(index, record) for the members that are traced.
template <typename Visit>
void StepDescription::for_each_member(const Visit& visit) {
  Json& records = (*record_)["requests"];
  for (size_t i = 0, listed = 0; i < plan_.members.size(); ++i) {
    if (plan_.watch.traced[i] != 0) visit(i, records[listed++]);
  }
}

StepDescription::StepDescription(const WatchedStep& step, SlotMirror& slots, int rank)
    : plan_(*step.plan), record_(std::make_shared<Json>()) {
  const StepWriter& descriptor = plan_.descriptor;
  Json copies = Json::array();
  for (const auto [from, to] : plan_.copies) copies.push_back({from, to});
  *record_ = {
      {"type", "step"},
      {"step", step.number},
      {"rank", rank},
      {"rows", descriptor.shape().rows},
      {"graph",
       step.graphs ? Json{{"seqs", step.graphs->seqs}, {"depth", step.graphs->depth}} : Json()},
      {"steered", plan_.steered},
      {"scores", plan_.scores_samples},
      {"all_logits", plan_.needs_all_logits},
      {"copies", copies},
      {"requests", Json::array()}};
  for_each_member([&](size_t i, Json& record) {
    const StepMember& member = plan_.members[i];
    const StepEntry& entry = descriptor.entries()[i];
    record = {{"request", member.id},
              {"kind", kind_of(entry)},
              {"position", entry.start},
              {"rows", entry.rows},
              {"draws", entry.sampled},
              {"tokens", Json::array()},
              {"slot", entry.slot},
              {"pages", slots[entry.slot].pages},
              {"state_blocks", slots[entry.slot].state_blocks}};
    if (entry.start == kAfterLastStep) return;
    const SeqInfo& seq = descriptor.prompts()[i - descriptor.shape().generating_seqs];
    describe_prompt(descriptor, seq, slots, record);
    for (const auto& [key, rows] :
         {std::pair{"scored", member.scored}, {"pooled", member.pooled}}) {
      if (rows.count > 0) record[key] = {seq.start + rows.first - seq.first_row, rows.count};
    }
  });
}

void StepDescription::add_steering(const SteeringTable& table) {
  for_each_member([&](size_t i, Json& record) {
    const StepMember& member = plan_.members[i];
    for (int j = 0; member.sample != kNoSample && j <= member.drafts; ++j)
      record["steering"].push_back(describe_steering(table[member.sample + j], table.mask_words));
  });
}

std::string StepDescription::finish(std::span<const ProbePage> pages, const StepDraws& draws) {
  const RowInfo* rows = nullptr;
  const SeqInfo* seqs = nullptr;
  std::map<Probe::Kind, Tensor> lists;
  for (const ProbePage& page : pages) {
    for (const Probe& probe : page.probes) {
      if (probe.kind == Probe::kRows && probe.place.part == StepPart::kModel && rows == nullptr)
        rows = page.data_of<RowInfo>(probe);
      if (probe.kind == Probe::kSeqs && rows != nullptr && seqs == nullptr)
        seqs = page.data_of<SeqInfo>(probe);
      if (probe.kind != Probe::kRawBest && probe.kind != Probe::kProcessedBest) continue;
      lists[probe.kind] = probe.shape;
      lists[probe.kind].data = const_cast<int32_t*>(page.data_of<int32_t>(probe));
    }
  }
  PLAIT_CHECK(rows != nullptr && seqs != nullptr);
  for_each_member([&](size_t i, Json& record) {
    const StepMember& member = plan_.members[i];
    record["position"] = seqs[i].start;
    for (const RowInfo& row : std::span(rows + seqs[i].first_row, seqs[i].rows))
      record["tokens"].push_back(row.token);
    if (member.sample == kNoSample) return;
    const int accepted = member.drafts > 0 ? draws.outcomes[i].accepted : 0;
    if (member.drafts > 0) {
      record["drafts"] = std::span(draws.outcomes[i].drafts, draws.outcomes[i].count);
      record["accepted"] = accepted;
    }
    for (int sample = member.sample; sample <= member.sample + accepted; ++sample) {
      record["drawn"].push_back(draws.tokens[sample]);
      for (const auto& [kind, list] : lists) {
        record[kind == Probe::kRawBest ? "top_logits" : "top_processed"].push_back(
            top_of({list.row<TokenLogit>(sample), size_t{1} * list.cols / 2}));
      }
    }
  });
  return line_of(*record_);
}

std::string describe_request(const SequenceSpec& spec, std::string_view label, int choice) {
  const SamplerSettings& settings = spec.settings;
  Json record{{"type", "request"},
              {"request", spec.id},
              {"request_id", label.empty() ? Json() : Json(label)},
              {"choice", choice},
              {"key", str("{:016x}", settings.key)},
              {"temperature", settings.temperature},
              {"top_k", settings.top_k},
              {"top_p", settings.top_p},
              {"min_p", settings.min_p},
              {"logprobs", settings.logprobs},
              {"prompt_logprobs", settings.prompt_logprobs},
              {"prompt", spec.prompt}};
  if (settings.lists != 0)
    record["listed"] = std::span(settings.listed, std::max(0, settings.logprobs));
  return line_of(record);
}

}  // namespace plait::trace
