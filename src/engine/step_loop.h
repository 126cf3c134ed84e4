// The engine's work, without its thread: plan a step, launch it, and hand out the results of the
// one before while it runs.
#pragma once

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "base/thread_pool.h"
#include "engine/crew.h"
#include "engine/engine.h"
#include "runner/offloader.h"
#include "sampling/steerer.h"
#include "scheduler/scheduler.h"
#include "speculation/policy.h"
#include "trace/recorder.h"

namespace plait {

// A request that has been checked.
struct Arrival {
  SequenceSpec spec;
  OutputCallback on_output;
  std::unique_ptr<Steerer> steerer;  // If spec.steered.
  std::string label;
  int choice = 0;
};

class StepLoop {
 public:
  StepLoop(Backend& backend, const Model& model, const Fit& fit, const EngineOptions& options,
           StepCallback on_step, Ranks* ranks, trace::Recorder* recorder, int replica);

  int graphs() const { return crew_.graphs(); }
  bool idle() const { return scheduler_.idle(); }
  EngineStats stats() const;

  void add(Arrival arrival);
  // Ignores a request that has ended.
  void cancel(RequestId id);
  void reset_prefix_cache() { scheduler_.cache().forget(); }

  // Launches a step if the device's queue has room for one, and otherwise waits for the oldest.
  // The loop must not be idle. False if all that it could do was to wait a little for a transfer.
  bool advance();
  // Runs the callbacks of the step that `advance` waited for, if it did. Call it before the next.
  void deliver();

  // Cancels every request. The loop cannot be used afterwards.
  void abandon();

 private:
  struct Client {
    OutputCallback on_output;
    bool wants_logprobs = false;
    int unreported_prompt_tokens = 0;
    std::vector<TokenScore> prompt_scores;  // Gathered for the first output.
    std::unique_ptr<Steerer> steerer;
    std::vector<double> pooled_sums;
    int pooled_rows = 0;
    std::optional<std::chrono::steady_clock::time_point> admitted;
    bool traced = false;
    trace::Life life;  // With a recorder.
  };

  struct Planned {
    StepPlan plan;
    int seqs = 0;   // What the policy was asked,
    int depth = 0;  // and said.
  };

  Planned& planned(uint64_t step) { return plans_[crew_.flight().place_of(step)]; }
  bool plan_next();
  void choose_watch(StepPlan& plan);
  bool launch_next();
  void steer(const StepPlan& plan);
  void retire(const Planned& step);
  void take_report(const StepPlan& plan, StepReport& report);
  void note_drafts(const Planned& step);
  void pool(Client& client, RowRange rows) const;
  // `ends` is whether the sequence ends with this step.
  void deliver(const Progress& progress, bool ends);
  std::optional<std::string> why_failed(const Progress& progress, Client& client);
  // Gives a request its last output.
  void finish(RequestId id, const Output& output);

  Scheduler scheduler_;
  DraftPolicy policy_;
  Crew crew_;
  Offloader offloader_;
  StepCallback on_step_;
  trace::Recorder* recorder_;
  size_t hidden_;
  std::unordered_map<RequestId, Client> clients_;
  std::vector<Planned> plans_;
  bool held_ = false;  // The next step has been planned, and waits for the pipeline to empty.
  bool drafts_;
  EngineStats totals_;
  bool paused_ = true;  // No step has been planned since there was last no request.
  StepResults results_;
  std::unordered_map<RequestId, std::string> faults_;  // That the step's report has found.
  std::span<const Progress> undelivered_;
  // A grammar's mask can take half a millisecond, and a step may need hundreds.
  ThreadPool mask_threads_{std::clamp(usable_cores() - 2, 1, 16)};
};

}  // namespace plait
