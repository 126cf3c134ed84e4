// One copy of the model at work: a step loop, the thread that runs it, and that thread's inbox.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "engine/step_loop.h"
#include "engine/watchdog.h"

namespace plait {

// Every method may be called from any thread, and none but `stop` waits for a step.
class Replica {
 public:
  // Called on a device fault or a stall, from either of its threads, and perhaps from both.
  using FailureCallback = std::function<void(const std::string& reason)>;

  Replica(Backend& backend, const Model& model, const Fit& fit, const EngineOptions& options,
          StepCallback on_step, Ranks* ranks, trace::Recorder* recorder, int index,
          FailureCallback on_failure);
  ~Replica() { stop(); }
  Replica(const Replica&) = delete;
  Replica& operator=(const Replica&) = delete;

  int graphs() const { return loop_.graphs(); }
  EngineStats stats() const;

  // They reach the scheduler together.
  void add(std::vector<Arrival> arrivals);
  void cancel(RequestId id);
  void reset_prefix_cache();

  // It runs no further step, and then reports this failure.
  void halt(const std::string& reason);
  // Cancels what is left, and ends the thread.
  void stop();

 private:
  struct Inbox {
    std::vector<Arrival> arrivals;
    std::vector<RequestId> cancels;
    std::vector<size_t> resets;  // Of the prefix cache, each after so many arrivals.

    bool empty() const { return arrivals.empty() && cancels.empty() && resets.empty(); }
  };

  void run();
  bool read_inbox();
  void publish_stats();

  FailureCallback on_failure_;
  StepLoop loop_;  // Only the thread touches it.
  std::thread thread_;

  mutable std::mutex mutex_;  // Guards all below, and is never held during a step or a callback.
  std::condition_variable wake_;
  Inbox inbox_;
  EngineStats stats_;
  std::optional<std::string> failure_;
  bool stopping_ = false;

  Watchdog watchdog_;  // Last, because its thread uses the rest.
};

}  // namespace plait
