// Which steps are in flight, and where. Every rank of a replica, and its scheduler, keep equal
// ones.
//
// A pipeline moves in turns. In each, every stage works on one step or on none, and all then hand
// over together: the last stage to the first, which ends the step. Without a pipeline a step ends
// in the turn that launches it.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>

#include "base/error.h"

namespace plait {

class Flight {
 public:
  // A host device has done a turn's work by the time it is queued, so it gains nothing from more.
  Flight(int stages, bool on_host) : pipe_(stages), on_host_(on_host) {}

  int stages() const { return static_cast<int>(pipe_.size()); }
  // The most steps in flight. Step n has place n % places().
  int places() const { return stages() + 1; }
  int place_of(uint64_t step) const { return static_cast<int>(step % places()); }

  uint64_t launched() const { return launched_; }
  uint64_t retired() const { return retired_; }
  int in_flight() const { return static_cast<int>(launched_ - retired_); }
  // Of those, the ones that have come out of the pipeline, and the others.
  int returned() const { return static_cast<int>(returned_ - retired_); }
  int piped() const { return in_flight() - returned(); }

  // The newest step that has returned is steered, and unfinished.
  bool awaits_steering() const { return awaits_steering_; }
  bool can_launch() const {
    return !awaits_steering_ && (on_host_ ? returned() == 0 : in_flight() < places());
  }

  // The step of a stage in the latest turn.
  std::optional<uint64_t> at(int stage) const {
    return pipe_[stage].present ? std::optional(pipe_[stage].step) : std::nullopt;
  }

  void turn(bool launches, bool steered) {
    PLAIT_CHECK(launches ? can_launch() : !awaits_steering_);
    pipe_.pop_back();
    pipe_.push_front({launched_, launches, launches && steered});
    launched_ += launches ? 1 : 0;
    returned_ += pipe_.back().present ? 1 : 0;
    awaits_steering_ = pipe_.back().steered;
  }

  void finish() {
    PLAIT_CHECK(awaits_steering_ && returned() == 1);
    awaits_steering_ = false;
  }

  void retire() {
    PLAIT_CHECK(returned() > (awaits_steering_ ? 1 : 0));
    ++retired_;
  }

 private:
  struct Slot {
    uint64_t step = 0;
    bool present = false;
    bool steered = false;
  };

  std::deque<Slot> pipe_;
  bool on_host_;
  bool awaits_steering_ = false;
  uint64_t launched_ = 0;
  uint64_t returned_ = 0;
  uint64_t retired_ = 0;
};

}  // namespace plait
