// A back end that times another's ops in the steps that ask for it, inside graphs too. Unlike the
// Profiler it never waits for the device, so it can watch a live server.
//
// A graph gets a twin with events between its ops when it is first timed. Other steps replay the
// plain one, and pay nothing.
#pragma once

#include <deque>

#include "trace/forwarding_backend.h"
#include "trace/forwarding_device.h"
#include "trace/place.h"
#include "trace/time/op_clock.h"
#include "trace/watcher.h"

namespace plait::trace {

class Timer final : public InterceptingBackend<Timer>, public Watcher {
 public:
  explicit Timer(Backend& inner, int rank = 0);

  Device& device() override { return device_; }
  std::vector<Watcher*> watchers() override;
  void begin_part(const StepPart& part) override;
  void begin_layer(int index) override;
  void begin_phase(std::string_view name) override;

  template <typename Args>
  void intercept(const char* name, const Args& args, Op<Args> op) {
    if (timed_ == nullptr) return (inner_.*op)(args);
    const NamedRange range(name);
    const Mark last = capturing_ && !timed_->empty() ? timed_->back().interval.end : nullptr;
    Interval interval = clock_.time([&] { (inner_.*op)(args); }, last);
    timed_->push_back({name, phase_of(name), place_.layer, std::move(interval)});
  }

  void admit(const WatchedStep& step) override;
  void attend(std::optional<uint64_t> step) override;
  void retire(uint64_t step, const StepDraws& draws, StepReport& report) override;

 private:
  class TwinGraph;

  class TwinningDevice final : public ForwardingDevice {
   public:
    TwinningDevice(Device& inner, Timer& timer) : ForwardingDevice(inner), timer_(timer) {}
    std::unique_ptr<Graph> capture(const std::function<void()>& work) override;

   private:
    Timer& timer_;
  };

  struct TimedOp {
    const char* name;
    std::string_view phase;
    int layer;
    Interval interval;
  };

  // A part of a step that nothing else interrupts.
  struct Stretch {
    Mark before;  // The end of the stretch before it, if that was timed.
    Interval interval;
    std::vector<TimedOp> ops;
  };

  struct Step {
    WatchedStep watched;
    int64_t launched_ns = 0;
    std::deque<Stretch> stretches;
  };

  // An event, and when the device came to it.
  struct Anchor {
    Mark mark;
    int64_t ns = 0;
    int64_t end_ns = 0;  // Of its step.
  };

  std::string_view phase_of(std::string_view op) const;
  Anchor anchor_of(const Step& step) const;

  int rank_;
  TwinningDevice device_;
  OpClock clock_;
  Place place_;
  std::string_view phase_;
  std::deque<Step> steps_;  // In flight.
  std::optional<uint64_t> attended_;
  Stretch* open_ = nullptr;
  Mark last_end_;
  std::vector<TimedOp>* timed_ = nullptr;  // Where the next ops go, if they are timed.
  bool capturing_ = false;
  Anchor anchor_;  // Of the step before, if that was timed.
};

}  // namespace plait::trace
