#include "scheduler/scheduler.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace plait {
namespace {

using State = Sequence::State;

// Tells the device what it lacks to run a sequence up to position `end`.
void send_tables(StepWriter& descriptor, Sequence& seq, int end) {
  Residence& home = seq.residence;
  if (home.tokens_sent == 0) {
    descriptor.patch_settings(home.slot, seq.settings);
    descriptor.patch(SlotTable::kStateBlocks, home.slot, 0, home.state_blocks);
  }
  const auto send = [&](SlotTable table, std::span<const int32_t> row, int& sent, int needed) {
    if (needed <= sent) return;
    descriptor.patch(table, home.slot, sent, row.subspan(sent, needed - sent));
    sent = needed;
  };
  send(SlotTable::kPages, home.pages, home.pages_sent, ceil_div(end, kPageTokens));
  // One token more than runs, because a prompt row is scored on the token after it.
  send(SlotTable::kTokens, seq.tokens, home.tokens_sent, std::min(end + 1, seq.length()));
}

}  // namespace

Scheduler::Scheduler(const StepLimits& limits, int blocks)
    : limits_(limits), pool_(blocks), free_slots_(limits.seqs) {
  PLAIT_CHECK(limits.seqs > 0 && limits.seqs <= limits.generating_rows);
  PLAIT_CHECK(limits.rows >= std::max(limits.generating_rows, kPageTokens));
  PLAIT_CHECK(blocks >= limits.state_blocks + limits.pages());
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

void Scheduler::add(SequenceSpec spec) {
  const auto length = static_cast<int>(spec.prompt.size());
  PLAIT_CHECK(length > 0 && length <= spec.max_length && spec.max_length <= limits_.length);
  std::sort(spec.stop_tokens.begin(), spec.stop_tokens.end());
  const auto [place, is_new] = sequences_.emplace(
      spec.id, Sequence{.id = spec.id,
                        .tokens = std::move(spec.prompt),
                        .prompt_length = length,
                        .max_length = spec.max_length,
                        .stop_tokens = std::move(spec.stop_tokens),
                        .settings = spec.settings,
                        .steered = spec.steered,
                        .pooling = spec.pooling,
                        .family = spec.family,
                        .rows_reported = spec.pooling == Pooling::kLast ? length - 1 : 0});
  PLAIT_CHECK(is_new);
  waiting_.push_back(&place->second);
}

void Scheduler::cancel(SequenceId id) {
  Sequence& seq = sequences_.at(id);
  end(seq);
  release_if_retired(seq);
}

bool Scheduler::plan(StepPlan& step) {
  step.descriptor.clear();
  step.members.clear();
  step.copies.clear();
  step.scores_samples = step.steered = false;
  const bool all_have_pages = grow_pages();
  if (all_have_pages) admit_family(step);
  plan_generating(step);
  const bool all_prompts_sent = plan_prompts(step);
  // A newcomer never takes what an older sequence is waiting for, so nobody starves.
  if (all_have_pages && all_prompts_sent) admit_waiting(step);
  return !step.members.empty();
}

// Gives a page to each sequence that has filled its last. False if some must sit this step out.
bool Scheduler::grow_pages() {
  int unserved = 0;
  for (int i = 0; i < running(); ++i) {
    Sequence& seq = *running_[i];
    if (!seq.generating() || seq.has_page_for_next_row()) continue;
    while (pool_.free_blocks() + draining_blocks_ <= unserved && running_.back() != &seq) {
      preempt_youngest();
    }
    if (pool_.free_blocks() > 0) {
      pool_.take(1, seq.residence.pages);
    } else {
      ++unserved;
    }
  }
  return unserved == 0;
}

void Scheduler::plan_generating(StepPlan& step) {
  const auto ready = [](const Sequence* seq) {
    return seq->generating() && seq->has_page_for_next_row();
  };
  int spare_rows = limits_.generating_rows -
                   static_cast<int>(std::count_if(running_.begin(), running_.end(), ready));
  for (Sequence* seq : running_) {
    if (!ready(seq)) continue;
    const int rows = std::min(seq->length() - seq->residence.computed, 1 + spare_rows);
    spare_rows -= rows - 1;
    add_rows(step, *seq, rows);
  }
}

// Continues the prompts that have begun. False if one has more to come.
bool Scheduler::plan_prompts(StepPlan& step) {
  for (Sequence* seq : running_) {
    if (!seq->in_prompt()) continue;
    if (const int rows = prompt_rows_that_fit(step, *seq); rows > 0) add_rows(step, *seq, rows);
    if (seq->in_prompt()) return false;
  }
  return true;
}

// Those of the youngest sequence's family start from copies of its blocks, if it is at the fork.
void Scheduler::admit_family(StepPlan& step) {
  if (running_.empty()) return;
  const Sequence& elder = *running_.back();
  const int shared = elder.fork_point();
  if (shared == 0 || elder.residence.computed != shared) return;
  int room = limits_.inherited_words() / (shared + shared / kPageTokens);
  for (; room > 0 && family_waits(elder) && can_admit(); --room) {
    Sequence& seq = admit();
    Residence& home = seq.residence;
    home.computed = shared;
    send_tables(step.descriptor, seq, shared);
    for (int i = 0; i < limits_.state_blocks; ++i) {
      step.copies.push_back({elder.residence.state_blocks[i], home.state_blocks[i]});
    }
    for (int i = 0; i < shared / kPageTokens; ++i) {
      step.copies.push_back({elder.residence.pages[i], home.pages[i]});
    }
  }
}

bool Scheduler::family_waits(const Sequence& seq) const {
  const auto next =
      std::ranges::find_if(waiting_, [&](const Sequence* other) { return other != &seq; });
  return seq.family != 0 && next != waiting_.end() && (*next)->family == seq.family;
}

void Scheduler::admit_waiting(StepPlan& step) {
  while (can_admit()) {
    const int rows = prompt_rows_that_fit(step, *waiting_.front());
    if (rows == 0) return;
    Sequence& seq = admit();
    add_rows(step, seq, rows);
    if (seq.in_prompt()) return;
  }
}

bool Scheduler::can_admit() const {
  if (waiting_.empty() || free_slots_.empty()) return false;
  const Sequence& seq = *waiting_.front();
  if (seq.steps_in_flight > 0) return false;  // Just preempted, and its last draw is not known yet.
  // All that it is known to need, so that only growth ever preempts. A block is left for each of
  // the others, or the next page boundary would undo this admission.
  return pool_.free_blocks() >=
         limits_.state_blocks + ceil_div(seq.length(), kPageTokens) + running();
}

Sequence& Scheduler::admit() {
  Sequence& seq = *running_.emplace_back(waiting_.front());
  waiting_.pop_front();
  seq.state = State::kRunning;
  seq.residence.slot = free_slots_.back();
  free_slots_.pop_back();
  pool_.take(limits_.state_blocks, seq.residence.state_blocks);
  pool_.take(ceil_div(seq.length(), kPageTokens), seq.residence.pages);
  return seq;
}

// A prompt is split only on page boundaries, where chunked recurrences keep their bits.
int Scheduler::prompt_rows_that_fit(const StepPlan& step, const Sequence& seq) const {
  const int room = limits_.rows - step.descriptor.shape().rows;
  const bool forks = seq.residence.computed < seq.fork_point() && family_waits(seq);
  const int left = (forks ? seq.fork_point() : seq.prompt_length) - seq.residence.computed;
  return left <= room ? left : room / kPageTokens * kPageTokens;
}

void Scheduler::add_rows(StepPlan& step, Sequence& seq, int rows) {
  Residence& home = seq.residence;
  const int start = home.computed;
  const int end = start + rows;
  const bool draws = end == seq.length() && end < seq.max_length;
  const StepShape before = step.descriptor.shape();
  StepMember member{.id = seq.id, .sample = draws ? before.samples : kNoSample};

  send_tables(step.descriptor, seq, end);
  if (seq.in_prompt()) {
    step.descriptor.add_prompt(home.slot, start, rows, draws);
    const bool pools = seq.pooling != Pooling::kNone;
    const int reported_end = pools ? end : std::min(end, seq.prompt_length - 1);
    if ((pools || seq.settings.prompt_logprobs != kNoLogprobs) &&
        reported_end > seq.rows_reported) {
      (pools ? member.pooled : member.scored) = {before.rows + seq.rows_reported - start,
                                                 reported_end - seq.rows_reported};
      seq.rows_reported = reported_end;
    }
  } else {
    step.descriptor.add_generating(home.slot, rows, draws);
  }
  step.members.push_back(member);

  home.computed = end;
  ++seq.steps_in_flight;
  if (draws) {
    ++seq.draws_in_flight;
    ++home.tokens_sent;  // The sampler puts it there.
    step.scores_samples |= seq.settings.logprobs != kNoLogprobs;
    step.steered |= seq.steered;
  }
}

std::span<const Progress> Scheduler::commit(const StepPlan& step, std::span<const int32_t> draws) {
  PLAIT_CHECK(std::cmp_equal(draws.size(), step.descriptor.shape().samples));
  progress_.clear();
  for (const StepMember& member : step.members) {
    Sequence& seq = sequences_.at(member.id);
    --seq.steps_in_flight;
    if (member.sample != kNoSample) --seq.draws_in_flight;
    if (seq.state != State::kEnded) {
      Progress progress{.member = member};
      if (member.sample != kNoSample) {
        progress.token = seq.tokens.emplace_back(draws[member.sample]);
        if (std::binary_search(seq.stop_tokens.begin(), seq.stop_tokens.end(), *progress.token)) {
          progress.end = Progress::End::kStop;
        }
      }
      // With nothing to generate, a sequence is at its full length before its prompt has run.
      if (progress.end == Progress::End::kNone && seq.length() == seq.max_length &&
          !seq.in_prompt() && seq.steps_in_flight == 0) {
        progress.end = Progress::End::kLength;
      }
      if (progress.end != Progress::End::kNone) end(seq);
      progress_.push_back(progress);
    }
    release_if_retired(seq);
  }
  return progress_;
}

void Scheduler::preempt_youngest() {
  Sequence& seq = *running_.back();
  running_.pop_back();
  waiting_.push_front(&seq);
  seq.state = State::kWaiting;
  draining_blocks_ += seq.residence.blocks();
  ++preemptions_;
  release_if_retired(seq);
}

void Scheduler::end(Sequence& seq) {
  PLAIT_CHECK(seq.state != State::kEnded);
  if (seq.state == State::kRunning) {
    running_.erase(std::find(running_.begin(), running_.end(), &seq));
    draining_blocks_ += seq.residence.blocks();
  } else {
    waiting_.erase(std::find(waiting_.begin(), waiting_.end(), &seq));
  }
  seq.state = State::kEnded;
}

// Destroys `seq` if it has ended.
void Scheduler::release_if_retired(Sequence& seq) {
  if (seq.state == State::kRunning || seq.steps_in_flight > 0) return;
  if (Residence& home = seq.residence; home.slot != Residence::kNoSlot) {
    draining_blocks_ -= home.blocks();
    pool_.give_back(home.pages);
    pool_.give_back(home.state_blocks);
    free_slots_.push_back(home.slot);
    home = {};
  }
  if (seq.state == State::kEnded) sequences_.erase(SequenceId{seq.id});
}

void Scheduler::audit() const {
  std::vector<int> block_owners(pool_.total_blocks());
  std::vector<int> slot_owners(limits_.seqs);
  for (const int slot : free_slots_) ++slot_owners.at(slot);
  int draining = 0;
  int live = 0;
  for (const auto& [id, seq] : sequences_) {
    const Residence& home = seq.residence;
    const bool resident = seq.state == State::kRunning || seq.steps_in_flight > 0;
    PLAIT_CHECK(resident == (home.slot != Residence::kNoSlot));
    PLAIT_CHECK(resident || seq.state == State::kWaiting);
    PLAIT_CHECK(home.computed <= seq.length() || seq.state == State::kEnded);
    if (resident) ++slot_owners.at(home.slot);
    for (const BlockId block : home.pages) ++block_owners.at(block);
    for (const BlockId block : home.state_blocks) ++block_owners.at(block);
    if (seq.state != State::kRunning) draining += home.blocks();
    if (seq.state != State::kEnded) ++live;
  }
  for (BlockId block = 0; block < pool_.total_blocks(); ++block) {
    PLAIT_CHECK(block_owners[block] == (pool_.is_held(block) ? 1 : 0));
  }
  for (const int owners : slot_owners) PLAIT_CHECK(owners == 1);
  PLAIT_CHECK(draining == draining_blocks_ && live == running() + waiting());
}

}  // namespace plait
