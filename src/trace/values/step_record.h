// A step's own line in the trace: enough to understand it, and to run it again (script.h).
#pragma once

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/json_fwd.h"
#include "scheduler/spec.h"
#include "trace/values/probe_log.h"
#include "trace/watcher.h"

namespace plait::trace {

// The block ids that descriptors have put in the slot tables.
class SlotMirror {
 public:
  struct Slot {
    std::vector<int32_t> pages;
    std::vector<int32_t> state_blocks;
  };

  void apply(const StepWriter& descriptor);
  const Slot& operator[](int slot) { return slots_[slot]; }

 private:
  std::unordered_map<int, Slot> slots_;
};

class StepDescription {
 public:
  // `slots` has had this step's descriptor.
  StepDescription(const WatchedStep& step, SlotMirror& slots, int rank);

  void add_steering(const SteeringTable& table);
  // Returns the line.
  std::string finish(std::span<const ProbePage> pages, const StepDraws& draws);

 private:
  template <typename Visit>
  void for_each_member(const Visit& visit);

  const StepPlan& plan_;
  std::shared_ptr<Json> record_;
};

// The line that introduces a request.
std::string describe_request(const SequenceSpec& spec, std::string_view label, int choice);

}  // namespace plait::trace
