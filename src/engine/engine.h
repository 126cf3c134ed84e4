// The engine: requests in, tokens out, on a thread of its own.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "engine/options.h"
#include "engine/request.h"
#include "models/model.h"

namespace plait {

class Ranks;
namespace trace {
class Recorder;
}

// Of all replicas together.
struct EngineStats {
  int running = 0;
  int waiting = 0;
  int used_blocks = 0;       // By running sequences.
  int cached_blocks = 0;     // By the prefix cache alone, on the device.
  int offloaded_blocks = 0;  // On the host.
  // Since start-up.
  uint64_t steps = 0;
  uint64_t prompt_tokens = 0;
  uint64_t cached_tokens = 0;  // Among those.
  uint64_t generated_tokens = 0;
  uint64_t preemptions = 0;
  uint64_t restored_blocks = 0;  // From the host.
  uint64_t rows = 0;
  std::array<uint64_t, 32>
      steps_by_rows{};        // Element i counts those with 2^i rows, or over half that.
  uint64_t draft_rounds = 0;  // Each is one sequence's drafts in one step.
  uint64_t drafts = 0;
  std::array<uint64_t, kMaxDrafts> accepted_drafts{};  // By their place in the round.

  EngineStats& operator+=(const EngineStats& other);
};

// A step that has run, for benchmarks.
struct StepRecord {
  StepShape shape;  // Without padding.
  // By the device's clock: the step's own work, and the time before it since the end of the step
  // before, which holds any wait for the host and the descriptor's copy.
  double seconds = 0;
  double gap_seconds = 0;
  int tokens = 0;  // That it gave.
};

// Runs like an OutputCallback, just before the step's outputs. Each replica has its own thread.
using StepCallback = std::function<void(const StepRecord&)>;

// The queue is full. The request is sound, and may be sent again.
class BusyError : public RequestError {
 public:
  using RequestError::RequestError;
};

// Every method may be called from any thread, and none waits for a step.
class Engine {
 public:
  // Sizes and allocates all memory, captures graphs and starts the thread. Throws ConfigError if
  // the options are wrong or do not fit. The back end and the model must outlive the engine, and
  // nothing else may use the back end meanwhile. With `ranks`, this is rank 0, and all others
  // are in `follow` (engine/follower.h). With a recorder, the back end has the watchers that it
  // needs.
  Engine(Backend& backend, const Model& model, const EngineOptions& options = {},
         const StepCallback& on_step = {}, Ranks* ranks = nullptr,
         trace::Recorder* recorder = nullptr);
  // Ends unfinished requests with kCancelled. It waits for the step under way, even a stalled one.
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  // Throws RequestError for a bad request, BusyError, and Error once the engine has failed.
  // Otherwise the callback runs until an output has a finish reason, perhaps before this returns,
  // and is then destroyed.
  RequestId submit(Request request);
  // All or none, and they reach the scheduler together. Neighbours with one prompt share its work,
  // even without a prefix cache.
  std::vector<RequestId> submit_all(std::vector<Request> requests);

  // The request soon ends with kCancelled, unless it ends otherwise first. Tokens may still arrive
  // until then. An id that has finished is ignored.
  void cancel(RequestId id);

  // No request that is submitted afterwards shares work with an earlier one.
  void reset_prefix_cache();

  const EngineLimits& limits() const;
  const MemoryReport& memory() const;
  EngineStats stats() const;
  // Why the engine stopped, after a device fault, a stall or the loss of a rank. All its requests
  // have ended with kError.
  std::optional<std::string> failure() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace plait
