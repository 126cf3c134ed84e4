// What runs in the next step. There is no clock, thread or device here.
//
// Sequences are served in order of arrival. Each step gives a row to every generating sequence, and
// what is left to replays, then prompts. When blocks run out, the youngest sequence gives up all of
// its own, and later runs its prompt again and replays what it had generated.
//
// Steps are planned before earlier ones are committed. A draw in flight is assumed not to be a stop
// token; when it is one, the draws after it are dropped. Nothing is freed while a step in flight
// touches it.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "cache/block_pool.h"
#include "scheduler/plan.h"
#include "scheduler/sequence.h"

namespace plait {

// What a committed step did for one sequence.
struct Progress {
  enum class End : uint8_t { kNone, kStop, kLength };

  StepMember member;
  std::optional<int32_t> token;
  End end = End::kNone;
};

class Scheduler {
 public:
  // `blocks` must hold one sequence of the greatest length.
  Scheduler(const StepLimits& limits, int blocks);

  void add(SequenceSpec spec);
  // The sequence makes no more progress. It must not have ended.
  void cancel(SequenceId id);

  // False when nothing can run until a step is committed or a sequence is added.
  bool plan(StepPlan& step);
  // Takes the draws of the oldest step in flight. The result lasts until the next commit.
  std::span<const Progress> commit(const StepPlan& step, std::span<const int32_t> draws);

  // No sequence is left, and no step is in flight.
  bool idle() const { return sequences_.empty(); }
  int running() const { return static_cast<int>(running_.size()); }
  int waiting() const { return static_cast<int>(waiting_.size()); }
  int used_blocks() const { return pool_.total_blocks() - pool_.free_blocks(); }
  uint64_t preemptions() const { return preemptions_; }

  // Stops the process unless every block and slot is free or has exactly one owner.
  void audit() const;

 private:
  bool grow_pages();
  void plan_generating(StepPlan& step);
  bool plan_prompts(StepPlan& step);
  void admit_family(StepPlan& step);
  bool family_waits(const Sequence& seq) const;
  void admit_waiting(StepPlan& step);
  bool can_admit() const;
  Sequence& admit();
  int prompt_rows_that_fit(const StepPlan& step, const Sequence& seq) const;
  static void add_rows(StepPlan& step, Sequence& seq, int rows);

  void preempt_youngest();
  void end(Sequence& seq);
  void release_if_retired(Sequence& seq);

  StepLimits limits_;
  BlockPool pool_;
  std::vector<int> free_slots_;
  std::unordered_map<SequenceId, Sequence> sequences_;
  // Oldest first, and all that run are older than all that wait.
  std::vector<Sequence*> running_;
  std::deque<Sequence*> waiting_;
  int draining_blocks_ = 0;  // Held only until the steps in flight retire.
  uint64_t preemptions_ = 0;
  std::vector<Progress> progress_;
};

}  // namespace plait
