#include "trace/time/timer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

namespace plait::trace {
namespace {

// Two events in a row lie about this far apart anyway.
constexpr int64_t kLeastIdleNs = 3000;

constexpr auto kCollectives =
    std::to_array<std::string_view>({"all_reduce", "all_gather", "combine", "hand_over"});
constexpr auto kSamplers =
    std::to_array<std::string_view>({"steer", "sample", "filter", "score", "accept"});

int64_t ns_between(const Mark& from, const Mark& to) {
  return std::llround(to->seconds_since(*from) * 1e9);
}

}  // namespace

class Timer::TwinGraph final : public Graph {
 public:
  TwinGraph(Timer& timer, std::unique_ptr<Graph> plain, std::function<void()> work)
      : timer_(timer), plain_(std::move(plain)), work_(std::move(work)) {}

  void replay() override {
    if (timer_.timed_ == nullptr) return plain_->replay();
    if (!twin_) capture();
    const NamedRange range("graph");
    twin_->replay();
    timer_.timed_->insert(timer_.timed_->end(), ops_.begin(), ops_.end());
  }

 private:
  void capture() {
    std::vector<TimedOp>* const step_ops = timer_.timed_;
    timer_.capturing_ = true;
    // A device beneath may run the work more than once, and keep only the last.
    twin_ = timer_.inner_.device().capture([this] {
      if (timer_.capturing_) (timer_.timed_ = &ops_)->clear();
      work_();
    });
    timer_.capturing_ = false;
    timer_.timed_ = step_ops;
  }

  Timer& timer_;
  std::unique_ptr<Graph> plain_;
  std::function<void()> work_;
  std::vector<TimedOp> ops_;
  std::unique_ptr<Graph> twin_;
};

std::unique_ptr<Graph> Timer::TwinningDevice::capture(const std::function<void()>& work) {
  std::unique_ptr<Graph> plain = inner_.capture(work);
  if (!plain) return nullptr;
  return std::make_unique<TwinGraph>(timer_, std::move(plain), work);
}

Timer::Timer(Backend& inner, int rank)
    : InterceptingBackend(inner),
      rank_(rank),
      device_(inner.device(), *this),
      clock_(inner.device()) {}

std::vector<Watcher*> Timer::watchers() {
  std::vector<Watcher*> all = inner_.watchers();
  all.push_back(this);
  return all;
}

void Timer::begin_part(const StepPart& part) {
  inner_.begin_part(part);
  place_ = Place::start_of(part.kind);
  phase_ = {};
}

void Timer::begin_layer(int index) {
  inner_.begin_layer(index);
  place_ = place_.in_layer(index);
}

void Timer::begin_phase(std::string_view name) {
  inner_.begin_phase(name);
  phase_ = name;
}

std::string_view Timer::phase_of(std::string_view op) const {
  if (std::ranges::count(kCollectives, op) > 0) return "collectives";
  if (op == "begin_step" || op == "adopt_step") return "set-up";
  if (place_.part == StepPart::kDrafter) return "drafter";
  if (place_.part == StepPart::kHead)
    return std::ranges::count(kSamplers, op) > 0 ? "sampling" : "head";
  if (!phase_.empty() && op != "embed") return phase_;
  return op.ends_with("linear") ? "projections" : op;
}

void Timer::admit(const WatchedStep& step) {
  if (step.number == 0) steps_.clear();  // An earlier engine may have ended with some in flight.
  if (rank_ > 0) keep_host_spans(step.plan->watch.timed);
  if (step.plan->watch.timed) steps_.push_back({step});
}

void Timer::attend(std::optional<uint64_t> step) {
  if (std::exchange(attended_, step) == step) return;
  if (open_ != nullptr) last_end_ = open_->interval.end = clock_.mark();
  open_ = nullptr;
  timed_ = nullptr;
  if (!step) return;
  const auto known =
      std::ranges::find(steps_, *step, [](const Step& s) { return s.watched.number; });
  if (known == steps_.end()) return last_end_.reset();
  if (known->stretches.empty()) {
    known->launched_ns = now_ns();
    if (known->watched.plan->watch.after_pause) last_end_.reset();
  }
  open_ = &known->stretches.emplace_back(last_end_, Interval{clock_.mark()});
  timed_ = &open_->ops;
}

// The device's clock is tied to the host's where one is known to wait for the other.
Timer::Anchor Timer::anchor_of(const Step& step) const {
  const Mark& start = step.stretches.front().interval.start;
  const int64_t length = ns_between(start, step.stretches.back().interval.end);
  int64_t ns = now_ns() - length;
  if (anchor_.mark && !step.watched.plan->watch.after_pause) {
    ns = anchor_.ns + ns_between(anchor_.mark, start);
  } else {
    ns = std::max(step.watched.queue_empty ? step.launched_ns : ns, anchor_.end_ns);
  }
  return {start, ns, ns + length};
}

void Timer::retire(uint64_t number, const StepDraws& /*draws*/, StepReport& report) {
  if (steps_.empty() || steps_.front().watched.number != number) return anchor_.mark.reset();
  const Step& step = steps_.front();
  anchor_ = anchor_of(step);
  const auto ns_of = [&](const Mark& mark) { return anchor_.ns + ns_between(anchor_.mark, mark); };
  const auto add = [&](Track track, Name name, Name phase, int64_t start, int64_t end,
                       int layer = 0) {
    if (track != Track::kIdle || end - start >= kLeastIdleNs)
      report.spans.push_back({track, name, phase, start, end, number, layer, rank_});
  };
  const char* kind = step.watched.plan->descriptor.prompts().empty() ? "decode" : "prefill";
  for (const auto& [before, interval, ops] : step.stretches) {
    const int64_t start = ns_of(interval.start);
    if (before)
      add(Track::kIdle, "idle", "idle", start - ns_between(before, interval.start), start);
    add(Track::kSteps, kind, kind, start, ns_of(interval.end));
    const Mark* last = &interval.start;
    int64_t last_ns = start;
    for (const TimedOp& op : ops) {
      const int64_t op_start = op.interval.start == *last ? last_ns : ns_of(op.interval.start);
      if (&op != ops.data()) add(Track::kIdle, "idle", "idle", last_ns, op_start);
      last = &op.interval.end;
      last_ns = ns_of(*last);
      add(Track::kOps, op.name, op.phase, op_start, last_ns, op.layer);
    }
  }
  if (rank_ > 0) take_host_spans(rank_, report.spans);
  steps_.pop_front();
}

}  // namespace plait::trace
