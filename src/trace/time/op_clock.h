// Timing ops by events in their device's queue, with no wait for it.
#pragma once

#include <memory>
#include <vector>

#include "ops/device.h"

namespace plait::trace {

// Its event serves again once the last copy is gone, which must be before the clock is.
using Mark = std::shared_ptr<Event>;

struct Interval {
  Mark start;
  Mark end;

  // Once the queue has passed it.
  double seconds() const { return end->seconds_since(*start); }
};

class OpClock {
 public:
  explicit OpClock(Device& device) : device_(device) {}

  // At the queue's end.
  Mark mark() {
    if (spare_.empty()) spare_.push_back(device_.make_event());
    Mark mark(spare_.back().release(), [this](Event* event) { spare_.emplace_back(event); });
    spare_.pop_back();
    mark->record();
    return mark;
  }

  // `start` is a mark that nothing has followed yet, if there is one.
  template <typename Work>
  Interval time(const Work& work, Mark start = {}) {
    if (!start) start = mark();
    work();
    return {std::move(start), mark()};
  }

 private:
  Device& device_;
  std::vector<std::unique_ptr<Event>> spare_;
};

}  // namespace plait::trace
