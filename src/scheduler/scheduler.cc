#include "scheduler/scheduler.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace plait {
namespace {

using State = Sequence::State;

}  // namespace

Scheduler::Scheduler(const StepLimits& limits, const CacheOptions& cache)
    : limits_(limits), cache_(cache, limits.state_blocks), free_slots_(limits.seqs) {
  PLAIT_CHECK(limits.seqs > 0 && limits.seqs <= limits.generating_rows);
  PLAIT_CHECK(limits.rows >= std::max(limits.generating_rows, kPageTokens));
  PLAIT_CHECK(cache.blocks >= limits.state_blocks + limits.pages());
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

void Scheduler::add(SequenceSpec spec) {
  const auto length = static_cast<int>(spec.prompt.size());
  PLAIT_CHECK(length > 0 && length <= spec.max_length && spec.max_length <= limits_.length);
  std::ranges::sort(spec.stop_tokens);
  const auto [place, is_new] = sequences_.emplace(
      spec.id, Sequence{.id = spec.id,
                        .tokens = std::move(spec.prompt),
                        .prompt_length = length,
                        .max_length = spec.max_length,
                        .stop_tokens = std::move(spec.stop_tokens),
                        .settings = spec.settings,
                        .steered = spec.steered,
                        .pooling = spec.pooling,
                        .rank = {spec.priority, ++arrivals_},
                        .rows_reported = spec.pooling == Pooling::kLast ? length - 1 : 0});
  PLAIT_CHECK(is_new);
  Sequence& seq = place->second;
  if (spec.cache_scope) seq.claim = cache_.claim(*spec.cache_scope, seq.tokens, spec.boundaries);
  waiting_[seq.rank] = unserved_[seq.rank.arrival] = &seq;
}

void Scheduler::cancel(SequenceId id) {
  Sequence& seq = sequences_.at(id);
  end(seq);
  release_if_retired(seq);
  cache_.tidy();
}

bool Scheduler::plan(StepPlan& step, int drafts, int piped) {
  PLAIT_CHECK(drafts <= limits_.drafts);
  StepBuilder builder(step, limits_, cache_.begin_step(), turns_);
  const bool all_have_pages = grow_pages();
  plan_generating(builder, drafts, piped, all_have_pages);
  // A newcomer never takes what a running sequence is waiting for.
  plan_prompts(builder, all_have_pages);
  const Sequence* urgent = std::exchange(crowded_out_, nullptr);
  if (urgent != nullptr && !urgent->overdue() && draining_ == 0 && !running_.empty() &&
      running_.back()->rank.priority > urgent->rank.priority) {
    preempt_last();
  }
  cache_.tidy();
  if (!step.members.empty()) ++turns_;
  return !step.members.empty();
}

// Gives a page to each sequence that has filled its last. False if some must sit this step out.
bool Scheduler::grow_pages() {
  bool all_served = true;
  for (int i = 0; i < running(); ++i) {
    Sequence& seq = *running_[i];
    if (!seq.generating() || seq.has_page_for_next_row()) continue;
    while (cache_.add_page(seq.residence.lease) == Room::kNone && draining_ == 0 &&
           !cache_.pins_snapshots() && running_.back() != &seq) {
      preempt_last();
    }
    all_served = all_served && seq.has_page_for_next_row();
  }
  return all_served;
}

void Scheduler::plan_generating(StepBuilder& step, int drafts, int piped, bool adds_pages) {
  ready_.clear();
  std::ranges::copy_if(running_, std::back_inserter(ready_), [&](const Sequence* seq) {
    return seq->generating() && seq->has_page_for_next_row() && seq->turns + piped <= turns_;
  });
  if (const size_t share = ceil_div(running(), limits_.stages); ready_.size() > share) {
    std::ranges::stable_sort(ready_, {}, &Sequence::turns);  // Those that have waited longest.
    ready_.resize(share);
  }
  int spare_rows = limits_.generating_rows - static_cast<int>(ready_.size());
  int draft_rows = limits_.draft_rows();
  for (Sequence* seq : ready_) {
    const int behind = seq->length() - seq->residence.computed;
    int own_drafts =
        std::min({drafts, spare_rows, draft_rows, seq->max_length - seq->length() - 1});
    if (behind > 1 || own_drafts == 0) {
      const int rows = std::min(behind, 1 + spare_rows);
      spare_rows -= rows - 1;
      step.add_generating(*seq, rows);
      continue;
    }
    if (adds_pages && seq->room() <= own_drafts) cache_.add_page(seq->residence.lease);
    own_drafts = std::min(own_drafts, seq->room() - 1);
    spare_rows -= own_drafts;
    draft_rows -= own_drafts;
    step.add_verifying(*seq, own_drafts);
  }
}

void Scheduler::plan_prompts(StepBuilder& step, bool admits) {
  std::vector<Sequence*> begun;
  std::ranges::copy_if(running_, std::back_inserter(begun), &Sequence::in_prompt);
  for (Sequence* seq : begun) {
    if (!cache_.has_arrived(seq->residence.lease)) continue;
    const int start = seq->residence.computed;
    if (admits) admit_waiting(step, {.more_urgent_than = seq->rank.priority});
    if (admits && !seq->overdue() &&
        step.prompt_rows_that_fit(*seq, start) < seq->prompt_length - start) {
      admit_waiting(step, {.only_short = true});
    }
    if (!run_prompt(step, *seq)) return;
  }
  if (admits) admit_waiting(step, {});
}

// False if the prompt has more to come.
bool Scheduler::run_prompt(StepBuilder& step, Sequence& seq) {
  Residence& home = seq.residence;
  const int rows = step.prompt_rows_that_fit(seq, home.computed);
  if (rows == 0) return false;
  const int end = home.computed + rows;
  const int earliest = limits_.reach > 0 ? home.deep.first_exact(home.computed, limits_.reach) : 0;
  const auto snapshots =
      cache_.advance(seq.claim, home.lease, earliest, end, running(), step.copies());
  if (snapshots) {
    step.add_prompt(seq, rows, *snapshots,
                    cache_.wanted_snapshots(seq.claim, end, end + limits_.reach));
  }
  if (seq.in_prompt()) return false;
  unserved_.erase(seq.rank.arrival);
  return true;
}

void Scheduler::admit_waiting(StepBuilder& step, const Round& round) {
  size_t passed_over = 0;  // A slot is left for each.
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    Sequence& seq = *next->second;
    const Rank rank = seq.rank;
    if (round.more_urgent_than && rank.priority >= *round.more_urgent_than) return;
    if (seq.steps_in_flight > 0) return;  // Just preempted, and its last draw is not known yet.
    if (free_slots_.size() <= passed_over) {
      if (passed_over == 0) crowded_out_ = &seq;
      return;
    }

    const Match match = cache_.match(seq.claim, seq.skippable_pages(), seq.pages());
    const int start = match.pages * kPageTokens;
    const int rows = step.prompt_rows_that_fit(seq, start, round.only_short ? 0.5 : 1);
    if (match.grows || (round.only_short && start + rows < seq.prompt_length)) {
      if (seq.overdue() || ++passed_over > kMostOvertakes) return;
    } else {
      if (rows == 0) return;
      const Room room = admit(seq, match.pages);
      if (room == Room::kNone) crowded_out_ = &seq;
      if (room != Room::kNow) return;
      const bool blocks = cache_.has_arrived(seq.residence.lease) && !run_prompt(step, seq);
      note_overtaking(seq);
      if (blocks || (!unserved_.empty() && unserved_.begin()->second->overdue())) return;
    }
    next = waiting_.upper_bound(rank);
  }
}

// It takes all that it is known to need, so that only growth ever preempts. A block is left for
// each of the others, or the next page boundary would undo this admission.
Room Scheduler::admit(Sequence& seq, int hit_pages) {
  Residence& home = seq.residence;
  const Room room = cache_.lease(seq.claim, hit_pages, seq.pages(), running(), home.lease);
  if (room != Room::kNow) return room;
  if (crowded_out_ == &seq) crowded_out_ = nullptr;
  waiting_.erase(seq.rank);
  join_running(seq);
  home.slot = free_slots_.back();
  free_slots_.pop_back();
  home.computed = hit_pages * kPageTokens;
  home.deep = DeepRun(home.computed);
  if (!seq.cached_tokens) seq.cached_tokens = home.computed;
  return room;
}

void Scheduler::note_overtaking(const Sequence& by) {
  if (unserved_.empty()) return;
  Sequence& oldest = *unserved_.begin()->second;
  if (oldest.rank.arrival >= by.rank.arrival || ++oldest.overtaken != kMostOvertakes) return;
  const Rank old = oldest.rank;
  oldest.rank.priority = Rank::kOverdue;
  if (waiting_.erase(old) > 0) {
    waiting_[oldest.rank] = &oldest;
  } else {
    std::erase(running_, &oldest);
    join_running(oldest);
  }
}

void Scheduler::join_running(Sequence& seq) {
  running_.insert(std::ranges::upper_bound(running_, seq.rank, {}, &Sequence::rank), &seq);
  seq.state = State::kRunning;
}

std::span<const Progress> Scheduler::commit(const StepPlan& step, std::span<const int32_t> draws,
                                            std::span<const DraftOutcome> outcomes) {
  PLAIT_CHECK(std::cmp_equal(draws.size(), step.descriptor.shape().samples));
  progress_.clear();
  for (const StepMember& member : step.members) {
    Sequence& seq = sequences_.at(member.id);
    --seq.steps_in_flight;
    cache_.retire(seq.residence.lease, step.number);
    std::span<const int32_t> own;
    if (member.sample != kNoSample) {
      const int accepted = member.drafts > 0 ? outcomes[&member - step.members.data()].accepted : 0;
      PLAIT_CHECK(accepted >= 0 && accepted <= member.drafts);
      own = draws.subspan(member.sample, 1 + accepted);
      seq.draws_in_flight -= 1 + member.drafts;
      seq.residence.computed -= member.drafts - accepted;
      seq.residence.tokens_sent -= member.drafts - accepted;
    }
    if (seq.state != State::kEnded) advance(seq, member, own);
    release_if_retired(seq);
  }
  cache_.tidy();
  return progress_;
}

void Scheduler::advance(Sequence& seq, const StepMember& member, std::span<const int32_t> draws) {
  Progress progress{.member = member, .cached_tokens = *seq.cached_tokens};
  if (draws.empty()) progress_.push_back(progress);
  for (const int32_t draw : draws) {
    progress.token = seq.tokens.emplace_back(draw);
    progress_.push_back(progress);
    ++progress.member.sample;
    if (std::ranges::binary_search(seq.stop_tokens, draw)) {
      progress_.back().end = Progress::End::kStop;
      return end(seq);
    }
  }
  // With nothing to generate, a sequence is at its full length before its prompt has run.
  if (seq.length() == seq.max_length && !seq.in_prompt() && seq.steps_in_flight == 0) {
    progress_.back().end = Progress::End::kLength;
    end(seq);
  }
}

void Scheduler::preempt_last() {
  Sequence& seq = *running_.back();
  running_.pop_back();
  waiting_[seq.rank] = unserved_[seq.rank.arrival] = &seq;
  seq.state = State::kWaiting;
  ++draining_;
  ++preemptions_;
  release_if_retired(seq);
}

void Scheduler::end(Sequence& seq) {
  PLAIT_CHECK(seq.state != State::kEnded);
  if (seq.state == State::kRunning) {
    std::erase(running_, &seq);
    ++draining_;
  } else {
    waiting_.erase(seq.rank);
  }
  unserved_.erase(seq.rank.arrival);
  seq.state = State::kEnded;
}

// Destroys `seq` if it has ended.
void Scheduler::release_if_retired(Sequence& seq) {
  if (seq.state == State::kRunning || seq.steps_in_flight > 0) return;
  if (Residence& home = seq.residence; home.slot != Residence::kNoSlot) {
    --draining_;
    cache_.release(seq.claim, home.lease);
    free_slots_.push_back(home.slot);
    home = {};
  }
  if (seq.state != State::kEnded) return;
  cache_.drop(seq.claim);
  sequences_.erase(SequenceId{seq.id});
}

void Scheduler::audit() const {
  std::vector<std::pair<const Claim*, const Lease*>> leases;
  std::vector<int> slot_owners(limits_.seqs);
  for (const int slot : free_slots_) ++slot_owners.at(slot);
  int live = 0;
  size_t unserved = 0;
  for (const auto& [id, seq] : sequences_) {
    const Residence& home = seq.residence;
    const bool resident = seq.state == State::kRunning || seq.steps_in_flight > 0;
    PLAIT_CHECK(resident == (home.slot != Residence::kNoSlot));
    PLAIT_CHECK(resident || seq.state == State::kWaiting);
    PLAIT_CHECK(home.computed <= seq.length() || seq.state == State::kEnded);
    if (resident) {
      ++slot_owners.at(home.slot);
      leases.emplace_back(&seq.claim, &home.lease);
    }
    if (seq.state != State::kEnded) ++live;
    if (seq.state == State::kWaiting || (seq.state == State::kRunning && seq.in_prompt()))
      ++unserved;
  }
  for (const int owners : slot_owners) PLAIT_CHECK(owners == 1);
  PLAIT_CHECK(std::ssize(leases) == running() + draining_ && live == running() + waiting());
  PLAIT_CHECK(unserved == unserved_.size() &&
              std::ranges::is_sorted(running_, {}, &Sequence::rank));
  cache_.audit(leases);
}

}  // namespace plait
