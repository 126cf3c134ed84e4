// A trace's steps, as plans that can run again.
#pragma once

#include <deque>
#include <map>
#include <memory>

#include "base/json_fwd.h"
#include "ops/steer.h"
#include "scheduler/plan.h"

namespace plait::trace {

class TraceReader;

struct ScriptedRequest {
  SequenceSpec spec;
  std::string label;
  int choice = 0;
};

struct ScriptedSteering {
  Steering steering;
  std::vector<TokenBias> biases;
  std::vector<uint32_t> mask;
};

struct ScriptedStep {
  int replica = 0;
  StepPlan plan;
  std::vector<ScriptedSteering> steering;  // By sample, if the plan is steered.
};

class Script {
 public:
  // Throws ConfigError if the trace lacks steps, or has any that its limits rule out.
  explicit Script(TraceReader& reader);

  // Only what the header has: the first three, the drafts and the state blocks.
  const StepLimits& limits() const { return limits_; }
  bool pooling() const { return pooling_; }
  // That the steps' ids need.
  int blocks() const { return blocks_; }
  const std::vector<ScriptedRequest>& requests() const { return requests_; }
  std::deque<ScriptedStep>& steps() { return steps_; }

 private:
  struct Sequence {
    SamplerSettings settings;
    std::vector<int32_t> prompt;  // Plans point to it.
    std::vector<int32_t> tokens;  // That, and then the draws so far.
  };

  // What a slot's tables hold.
  struct Slot {
    std::optional<SequenceId> id;
    size_t tokens = 0;
    std::vector<int32_t> pages;
    int length = 0;
  };

  void read_header(const Json& header);
  void add_request(const Json& record);
  void add_step(const Json& record);
  void add_member(const Json& record, ScriptedStep& step);
  void add_prompt(const Json& record, const Sequence& seq, StepPlan& plan);
  void send_tables(const Json& record, const Sequence& seq, Slot& slot, StepWriter& descriptor);
  void force(const Json& record, Sequence& seq, StepWatch& watch) const;
  ScriptedSteering steering_of(const Json& record) const;
  std::vector<int32_t> blocks_of(const Json& ids, int least, int most);
  int32_t token_of(const Json& token) const;

  StepLimits limits_;
  bool pooling_ = false;
  int vocabulary_ = 0;
  int replicas_ = 1;
  int replica_ranks_ = 1;
  int blocks_ = 0;
  std::vector<ScriptedRequest> requests_;
  std::deque<ScriptedStep> steps_;
  std::map<SequenceId, Sequence> sequences_;
  std::map<std::pair<int, int>, Slot> slots_;  // By replica, and number.
  std::map<int, uint64_t> next_steps_;         // By replica.
};

}  // namespace plait::trace
