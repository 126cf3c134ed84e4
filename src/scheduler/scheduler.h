// What runs in the next step. There is no clock, thread or device here.
//
// Sequences are served by priority, then in order of arrival. Each step gives a row to every
// generating sequence, and what is left to replays, then prompts. A prompt is passed over while
// another computes its prefix, and short prompts may go beside a long one; but the oldest is
// overtaken only so often, and then goes before all. When blocks run out, or a more urgent sequence
// finds no room, the last in rank gives up its own. It later resumes from the cache, and replays
// what it had generated.
//
// Steps are planned before earlier ones are committed. A draw in flight is assumed not to be a stop
// token; when it is one, the draws after it are dropped. A draft in flight is assumed to be
// accepted, so no step passes a sequence's length or pages. Drafts never preempt. Nothing is freed
// while a step in flight touches it.
//
// In a pipeline, generating sequences are shared out among as many steps as there are stages, since
// each must wait for its draw to come round. A prompt's chunks follow each other at once.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "cache/cache.h"
#include "ops/drafts.h"
#include "scheduler/step_builder.h"

namespace plait {

inline constexpr int kMostOvertakes = 64;

// What a committed step did for one sequence. There is one for each token that it gave.
struct Progress {
  enum class End : uint8_t { kNone, kStop, kLength };

  StepMember member;  // Its `sample` is this token's.
  std::optional<int32_t> token;
  End end = End::kNone;
  int cached_tokens = 0;
};

class Scheduler {
 public:
  // The cache must hold one sequence of the greatest length.
  Scheduler(const StepLimits& limits, const CacheOptions& cache);

  void add(SequenceSpec spec);
  // The sequence makes no more progress. It must not have ended.
  void cancel(SequenceId id);

  // False when nothing can run until a step is committed, a transfer lands or a sequence is added.
  // Each generating sequence gets `drafts` rows for drafts, as far as there is room.
  // The newest `piped` steps have yet to come out of the pipeline.
  bool plan(StepPlan& step, int drafts = 0, int piped = 0);
  // Takes the draws of the oldest step in flight. The result lasts until the next commit.
  // If it had drafts, there is an outcome for each generating sequence.
  std::span<const Progress> commit(const StepPlan& step, std::span<const int32_t> draws,
                                   std::span<const DraftOutcome> outcomes = {});

  // Whoever runs the steps also runs its transfers.
  Cache& cache() { return cache_; }
  const Cache& cache() const { return cache_; }

  // No sequence is left, and no step or transfer is in flight.
  bool idle() const { return sequences_.empty() && cache_.still(); }
  int running() const { return static_cast<int>(running_.size()); }
  int waiting() const { return static_cast<int>(waiting_.size()); }
  uint64_t preemptions() const { return preemptions_; }

  // Stops the process unless every block and slot is free or has exactly one owner.
  void audit() const;

 private:
  // Which waiting sequences a round of admissions takes.
  struct Round {
    std::optional<int64_t> more_urgent_than;  // A priority.
    bool only_short = false;                  // Those that end within half of the step.
  };

  bool grow_pages();
  void plan_generating(StepBuilder& step, int drafts, int piped, bool adds_pages);
  void advance(Sequence& seq, const StepMember& member, std::span<const int32_t> draws);
  void plan_prompts(StepBuilder& step, bool admits);
  bool run_prompt(StepBuilder& step, Sequence& seq);
  void admit_waiting(StepBuilder& step, const Round& round);
  Room admit(Sequence& seq, int hit_pages);
  void note_overtaking(const Sequence& by);
  void join_running(Sequence& seq);

  void preempt_last();
  void end(Sequence& seq);
  void release_if_retired(Sequence& seq);

  StepLimits limits_;
  Cache cache_;
  std::vector<int> free_slots_;
  std::unordered_map<SequenceId, Sequence> sequences_;
  std::vector<Sequence*> running_;  // By rank.
  std::map<Rank, Sequence*> waiting_;
  std::map<uint64_t, Sequence*> unserved_;  // By arrival: those that wait, or are in their prompt.
  const Sequence* crowded_out_ = nullptr;   // Found no room in the step being planned.
  int draining_ = 0;  // Sequences that hold blocks only until the steps in flight retire.
  uint64_t turns_ = 0;
  uint64_t arrivals_ = 0;
  uint64_t preemptions_ = 0;
  std::vector<Sequence*> ready_;
  std::vector<Progress> progress_;
};

}  // namespace plait
