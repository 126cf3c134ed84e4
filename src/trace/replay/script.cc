// The numbers become addresses on a device, so each is checked.
#include "trace/replay/script.h"

#include <cmath>

#include "ops/drafts.h"
#include "ops/sample.h"
#include "trace/reading/reader.h"

namespace plait::trace {
namespace {

constexpr int kLargest = 1 << 26;  // So that no sum of a few overflows.

int within(const Json& number, int64_t least, int64_t most) {
  if (!number.is_number_integer() || number < least || number > most)
    throw Error(
        str("{:.40} stands where a number from {} to {} belongs", number.dump(), least, most));
  return number;
}

void require(bool sound, const char* otherwise) {
  if (!sound) throw Error(otherwise);
}

}  // namespace

Script::Script(TraceReader& reader) {
  if (reader.header()["all_steps"] != true) {
    throw ConfigError(
        str("{} lacks what came before some of its steps. Trace again without "
            "--trace-requests and --kv-offloading-size, and with any --trace-steps "
            "from 0.",
            reader.name()));
  }
  reader.read([&](const std::string& type, const Json& record) {
    if (vocabulary_ == 0) read_header(reader.header());
    if (type == "request") add_request(record);
    if (type == "step") add_step(record);
  });
  if (steps_.empty())
    throw ConfigError(str("{} has no step. Send its server a request first.", reader.name()));
}

void Script::read_header(const Json& header) {
  const Json& limits = header.at("limits");
  const Json& layout = header.at("layout");
  limits_ = {.seqs = within(limits.at("seqs"), 1, 1 << 12),
             .rows = within(limits.at("rows"), 1, kLargest),
             .generating_rows = within(limits.at("generating_rows"), 1, kLargest),
             .length = within(limits.at("length"), 1, kLargest),
             .state_blocks = within(limits.at("state_blocks"), 0, 1 << 16),
             .drafts = within(limits.at("drafts"), 0, kMaxDrafts),
             .stages = within(layout.at("pipeline"), 1, 1 << 10)};
  pooling_ = limits.at("pooling");
  vocabulary_ = within(header.at("shape").at("vocabulary"), 1, kLargest);
  replicas_ = within(layout.at("data"), 1, 1 << 10);
  replica_ranks_ = limits_.stages * within(layout.at("tensor"), 1, 1 << 10);
  blocks_ = limits_.pages() + limits_.state_blocks;
}

int32_t Script::token_of(const Json& token) const { return within(token, 0, vocabulary_ - 1); }

std::vector<int32_t> Script::blocks_of(const Json& ids, int least, int most) {
  require(ids.is_array() && std::ssize(ids) >= least && std::ssize(ids) <= most,
          "a list of blocks has the wrong length");
  for (const Json& id : ids) blocks_ = std::max(blocks_, within(id, 0, kLargest) + 1);
  return ids;
}

void Script::add_request(const Json& record) {
  SamplerSettings settings{
      .key = parse_hex(record.at("key").get<std::string>()),
      .temperature = record.at("temperature"),
      .top_k = within(record.at("top_k"), 0, INT32_MAX),
      .top_p = record.at("top_p"),
      .min_p = record.at("min_p"),
      .logprobs = within(record.at("logprobs"), kNoLogprobs, kMaxTopLogprobs),
      .prompt_logprobs = within(record.at("prompt_logprobs"), kNoLogprobs, kMaxTopLogprobs),
      .lists = record.contains("listed") ? 1 : 0};
  require(settings.temperature >= 0 && settings.top_p > 0 && settings.min_p <= 1,
          "its sampling is impossible");
  for (int i = 0; settings.lists != 0 && i < settings.logprobs; ++i)
    settings.listed[i] = token_of(record["listed"].at(i));
  std::vector<int32_t> prompt;
  for (const Json& token : record.at("prompt")) prompt.push_back(token_of(token));
  const SequenceId id = record.at("request");
  require(sequences_.try_emplace(id, settings, prompt, prompt).second,
          "its request is there twice");
  const Json& label = record.at("request_id");
  requests_.push_back({SequenceSpec{.id = id, .prompt = std::move(prompt), .settings = settings},
                       label.is_null() ? "" : label.get<std::string>(), record.at("choice")});
}

void Script::add_step(const Json& record) {
  ScriptedStep& step = steps_.emplace_back();
  step.replica = within(record.at("rank"), 0, replicas_ * replica_ranks_ - 1) / replica_ranks_;
  StepPlan& plan = step.plan;
  plan.number = next_steps_[step.replica]++;
  require(record.at("step") == plan.number, "a step before it is missing");
  plan.steered = record.at("steered");
  plan.scores_samples = record.at("scores");
  plan.needs_all_logits = record.at("all_logits");
  for (const Json& copy : record.at("copies")) {
    const std::vector<int32_t> ends = blocks_of(copy, 2, 2);
    plan.copies.push_back({ends[0], ends[1]});
  }
  for (const Json& member : record.at("requests")) add_member(member, step);
  const StepWriter& descriptor = plan.descriptor;
  const StepShape& shape = descriptor.shape();
  require(shape.seqs > 0 && shape.generating_rows <= limits_.generating_rows &&
              shape.samples <= limits_.samples() &&
              std::ssize(descriptor.snapshots()) <= limits_.snapshots() &&
              descriptor.bytes() <= limits_.descriptor_bytes(),
          "the step is beyond the limits");
}

void Script::add_member(const Json& record, ScriptedStep& step) {
  StepPlan& plan = step.plan;
  StepWriter& descriptor = plan.descriptor;
  const auto found = sequences_.find(record.at("request"));
  require(found != sequences_.end(), "no line before it has its request");
  Sequence& seq = found->second;
  const int number = within(record.at("slot"), 0, limits_.seqs - 1);
  require(std::ranges::count(descriptor.entries(), number, &StepEntry::slot) == 0,
          "a slot is there twice");
  const int rows = within(record.at("rows"), 1, limits_.rows - descriptor.shape().rows);
  const int start = within(record.at("position"), 0, limits_.length - rows);
  const int draws = within(record.at("draws"), 0, std::min(rows, 1 + limits_.drafts));
  const int drafts = std::max(0, draws - 1);
  require(start + rows - drafts <= std::ssize(seq.tokens), "it runs tokens that were never drawn");
  plan.members.push_back(
      {found->first, draws > 0 ? descriptor.shape().samples : kNoSample, drafts});

  Slot& slot = slots_[{step.replica, number}];
  const bool prompt = record.at("kind") == "prompt";
  if (!prompt) {
    require(descriptor.prompts().empty() && slot.id == found->first && slot.length == start &&
                (drafts == 0 || rows == draws),
            "a sequence does not go on where it was");
  }
  if (std::exchange(slot.id, found->first) != found->first) slot.tokens = 0;
  send_tables(record, seq, slot, descriptor);
  if (prompt) {
    add_prompt(record, seq, plan);
  } else {
    drafts > 0 ? descriptor.add_verifying(number, drafts)
               : descriptor.add_generating(number, rows, draws > 0);
  }
  force(record, seq, plan.watch);
  slot.length = start + rows - drafts + (drafts > 0 ? within(record.at("accepted"), 0, drafts) : 0);
  if (draws > 0) slot.tokens = seq.tokens.size();
  for (int i = 0; plan.steered && i < draws; ++i)
    step.steering.push_back(steering_of(record.at("steering").at(i)));
}

void Script::send_tables(const Json& record, const Sequence& seq, Slot& slot,
                         StepWriter& descriptor) {
  const int number = record["slot"];
  const int end = record["position"].get<int>() + record["rows"].get<int>();
  if (record["kind"] == "prompt") {
    descriptor.patch_settings(number, seq.settings);
    descriptor.patch(
        SlotTable::kStateBlocks, number, 0,
        blocks_of(record.at("state_blocks"), limits_.state_blocks, limits_.state_blocks));
  }
  std::vector<int32_t> pages =
      blocks_of(record.at("pages"), ceil_div(end, kPageTokens), limits_.pages());
  auto kept = std::ranges::mismatch(pages, slot.pages).in1 - pages.begin();
  // A record's list ends where its last patch did, so one that only got shorter needs a patch too.
  if (pages.size() < slot.pages.size()) kept = std::min(kept, std::ssize(pages) - 1);
  descriptor.patch(SlotTable::kPages, number, kept, std::span(pages).subspan(kept));
  slot.pages = std::move(pages);
  const size_t needed = std::min<size_t>(end + 1, seq.tokens.size());
  if (needed <= slot.tokens) return;
  descriptor.patch(SlotTable::kTokens, number, slot.tokens,
                   std::span(seq.tokens).first(needed).subspan(slot.tokens));
  slot.tokens = needed;
}

void Script::add_prompt(const Json& record, const Sequence& seq, StepPlan& plan) {
  StepWriter& descriptor = plan.descriptor;
  const int start = record["position"];
  const int end = start + record["rows"].get<int>();
  require(start % kPageTokens == 0 && end <= std::ssize(seq.prompt) && record["draws"] <= 1,
          "a prompt is cut in the wrong place");
  const int row_of_zero = descriptor.shape().rows - start;
  descriptor.add_prompt(record["slot"], start, end - start, record["draws"] == 1,
                        seq.prompt.data());
  if (record.contains("reach")) descriptor.clear_reach();
  int reached = start;
  for (const Json& run : record.value("reach", Json::array())) {
    const int first = within(run.at(0), reached, end - 1);
    reached = first + within(run.at(1), 1, end - first);
    descriptor.add_reach(first, reached - first, within(run.at(2), 0, first));
  }
  for (const Json& snapshot : record.value("snapshots", Json::array())) {
    const int row = row_of_zero + within(snapshot.at("length"), start + 1, end) - 1;
    require((row + 1 - row_of_zero) % kPageTokens == 0 &&
                std::ranges::any_of(descriptor.reached(),
                                    [&](const SeqInfo& run) {
                                      return row >= run.first_row && row < run.first_row + run.rows;
                                    }),
            "a snapshot is in the wrong place");
    descriptor.add_snapshot(
        row, within(snapshot.at("slot"), limits_.seqs, limits_.slots() - 1),
        blocks_of(snapshot.at("state_blocks"), limits_.state_blocks, limits_.state_blocks));
  }
  const auto range_of = [&](const char* key, int most_end) {
    if (!record.contains(key)) return RowRange();
    const int first = within(record[key].at(0), start, most_end - 1);
    return RowRange{row_of_zero + first, within(record[key].at(1), 1, most_end - first)};
  };
  plan.members.back().scored = range_of("scored", std::min<int>(end, std::ssize(seq.prompt) - 1));
  plan.members.back().pooled = range_of("pooled", pooling_ ? end : start);
}

void Script::force(const Json& record, Sequence& seq, StepWatch& watch) const {
  const int slot = record["slot"];
  const int draws = record["draws"];
  if (draws == 0) return;
  const int next = record["position"].get<int>() + record["rows"].get<int>() - draws + 1;
  require(next == std::ssize(seq.tokens), "a token is drawn twice");
  for (int i = 0; i + 1 < draws; ++i) {
    const Json& drafts = record.at("drafts");
    watch.forced_drafts.push_back(
        {slot, next + i, i < std::ssize(drafts) ? token_of(drafts.at(i)) : kNoDraft});
  }
  const Json& drawn = record.at("drawn");
  require(std::ssize(drawn) == 1 + record.value("accepted", 0) && std::ssize(drawn) <= draws,
          "its draws and its drafts disagree");
  for (const Json& token : drawn) {
    const int32_t id = token == kUnsoundDraw ? 0 : token_of(token);
    if (token != kUnsoundDraw)
      watch.forced_draws.push_back({slot, static_cast<int>(seq.tokens.size()), id});
    seq.tokens.push_back(id);
  }
}

ScriptedSteering Script::steering_of(const Json& record) const {
  ScriptedSteering row{{record.at("prompt_length"), record.at("repetition"), record.at("frequency"),
                        record.at("presence")}};
  for (const Json& bias : record.value("biases", Json::array()))
    row.biases.push_back(
        {token_of(bias.at(0)), bias.at(1).is_null() ? -INFINITY : bias[1].get<float>()});
  row.steering.bias_count = within(row.biases.size(), 0, kMaxBiases);
  for (const auto& [key, kind] :
       {std::pair{"allowed", MaskKind::kDraw}, {"grammar", MaskKind::kGrammar}}) {
    if (!record.contains(key)) continue;
    const std::string digits = record[key];
    require(row.mask.empty() && std::ssize(digits) == 8 * ceil_div(vocabulary_, 32),
            "a mask has the wrong length");
    for (size_t i = 0; i < digits.size(); i += 8)
      row.mask.push_back(parse_hex(digits.substr(i, 8)));
    row.steering.mask = kind;
  }
  return row;
}

}  // namespace plait::trace
