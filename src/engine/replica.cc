#include "engine/replica.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/format.h"

namespace plait {

Replica::Replica(Backend& backend, const Model& model, const Fit& fit, const EngineOptions& options,
                 StepCallback on_step, Ranks* ranks, trace::Recorder* recorder, int index,
                 FailureCallback on_failure)
    : on_failure_(std::move(on_failure)),
      loop_(backend, model, fit, options, std::move(on_step), ranks, recorder, index),
      watchdog_(std::chrono::duration<double>(fit.engine.step_timeout),
                [this, seconds = fit.engine.step_timeout] {
                  on_failure_(
                      str("no step has ended for {} s. If steps can take that long here, "
                          "raise --step-timeout",
                          seconds));
                }) {
  thread_ = std::thread([this] { run(); });
}

EngineStats Replica::stats() const {
  const std::lock_guard lock(mutex_);
  return stats_;
}

void Replica::add(std::vector<Arrival> arrivals) {
  const std::lock_guard lock(mutex_);
  stats_.waiting += static_cast<int>(arrivals.size());
  std::ranges::move(arrivals, std::back_inserter(inbox_.arrivals));
  wake_.notify_one();
}

void Replica::cancel(RequestId id) {
  const std::lock_guard lock(mutex_);
  if (failure_) return;
  inbox_.cancels.push_back(id);
  wake_.notify_one();
}

void Replica::reset_prefix_cache() {
  const std::lock_guard lock(mutex_);
  inbox_.resets.push_back(inbox_.arrivals.size());
  wake_.notify_one();
}

void Replica::halt(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  failure_ = reason;
  stats_.running = stats_.waiting = stats_.used_blocks = 0;
}

void Replica::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void Replica::run() {
  try {
    while (read_inbox()) {
      if (loop_.idle() || loop_.advance()) watchdog_.note_progress();
      publish_stats();  // First, so that whoever has seen an output finds it counted.
      loop_.deliver();
    }
    loop_.abandon();
  } catch (const std::exception& error) {
    on_failure_(error.what());
  }
  watchdog_.set_busy(false);
}

// Sleeps while there is nothing to do. False when it is time to stop.
bool Replica::read_inbox() {
  std::unique_lock lock(mutex_);
  watchdog_.set_busy(!loop_.idle());
  wake_.wait(lock, [&] { return stopping_ || !loop_.idle() || !inbox_.empty(); });
  if (failure_) throw Error(*failure_);
  watchdog_.set_busy(true);
  Inbox inbox = std::exchange(inbox_, {});
  const bool stopping = stopping_;
  lock.unlock();
  for (size_t i = 0; i <= inbox.arrivals.size(); ++i) {
    if (std::ranges::binary_search(inbox.resets, i)) loop_.reset_prefix_cache();
    if (i < inbox.arrivals.size()) loop_.add(std::move(inbox.arrivals[i]));
  }
  for (const RequestId id : inbox.cancels) loop_.cancel(id);
  return !stopping;
}

void Replica::publish_stats() {
  const std::lock_guard lock(mutex_);
  if (failure_) return;
  stats_ = loop_.stats();
  stats_.waiting += static_cast<int>(inbox_.arrivals.size());
}

}  // namespace plait
