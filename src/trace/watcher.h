// What a runner tells the back ends that follow whole steps, and what they have to say in return.
// Every rank has its own watchers. Their reports all go to rank 0's Recorder.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/message.h"
#include "ops/drafts.h"
#include "ops/steer.h"
#include "scheduler/plan.h"
#include "trace/span.h"

namespace plait {

// An op that gave a sequence a value which is not finite.
struct NonFinite {
  SequenceId id = 0;
  int draft = 0;  // It counts only if so many of the step's drafts were accepted.
  int layer = 0;
  int index = 0;  // Of the op, in its layer.
  int position = 0;
  int rank = 0;
  trace::Name op;
  trace::Name tensor;
};

// Of one step.
struct StepReport {
  std::string records;  // Lines for the trace.
  uint64_t dumped_bytes = 0;
  std::vector<NonFinite> faults;
  std::vector<trace::Span> spans;

  void save(Message& message) const { message.put(records, dumped_bytes, faults, spans); }
  // Adds another rank's.
  void load(Message& message);
  // What to tell a sequence of which so many drafts were accepted, if any op failed it.
  std::optional<std::string> first_fault(SequenceId id, int accepted) const;
};

struct WatchedStep {
  uint64_t number = 0;
  const StepPlan* plan = nullptr;   // It lasts until the step has retired.
  std::optional<StepShape> graphs;  // The shape of those that it replays.
  bool queue_empty = false;         // The device starts on it at once.
};

struct StepDraws {
  std::span<const int32_t> tokens;
  std::span<const DraftOutcome> outcomes;
};

// The runner's thread calls it, and only for steps with StepWatch::reports.
class Watcher {
 public:
  virtual ~Watcher() = default;

  virtual void admit(const WatchedStep& step) = 0;
  // The step that the next ops and graphs are for, if any.
  virtual void attend(std::optional<uint64_t> /*step*/) {}
  virtual void steer(uint64_t /*step*/, const SteeringTable& /*table*/) {}
  // The device has finished it. The draws are known in a pipeline's first stage alone.
  virtual void retire(uint64_t /*step*/, const StepDraws& /*draws*/, StepReport& /*report*/) {}
};

}  // namespace plait
