// The engine's work, without its thread: plan a step, launch it, and hand out the results of the
// one before while it runs.
#pragma once

#include <array>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "engine/engine.h"
#include "engine/fit.h"
#include "runner/runner.h"
#include "scheduler/scheduler.h"

namespace plait {

class StepLoop {
 public:
  StepLoop(Backend& backend, const Model& model, const Fit& fit, bool graphs, StepCallback on_step);

  int graphs() const { return runner_.graphs(); }
  bool idle() const { return scheduler_.idle(); }
  EngineStats stats() const;

  void add(SequenceSpec spec, OutputCallback on_output);
  // Ignores a request that has ended.
  void cancel(RequestId id);

  // Launches a step if the device's queue has room for one, and otherwise waits for the oldest.
  // The loop must not be idle.
  void advance();
  // Runs the callbacks of the step that `advance` waited for, if it did. Call it before the next.
  void deliver();

  // Ends every request. The loop cannot be used afterwards.
  void abandon(FinishReason reason, std::string_view error);

 private:
  struct Client {
    OutputCallback on_output;
    bool wants_logprobs = false;
    int unreported_prompt_tokens = 0;
    std::vector<TokenScore> prompt_scores;  // Gathered for the first output.
  };

  void deliver(const Progress& progress);

  Scheduler scheduler_;
  Runner runner_;
  StepCallback on_step_;
  std::unordered_map<RequestId, Client> clients_;
  std::array<StepPlan, kMaxStepsInFlight> plans_;
  EngineStats totals_;
  StepResults results_;
  std::span<const Progress> undelivered_;
};

}  // namespace plait
