// A thread that notices when another has work, and gets none of it done.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace plait {

class Watchdog {
 public:
  // `on_stall` runs at most once, on the watchdog's thread, within a quarter more than `limit`.
  Watchdog(std::chrono::duration<double> limit, std::function<void()> on_stall)
      : thread_([this, limit, on_stall = std::move(on_stall)](const std::stop_token& stop) {
          if (finds_stall(limit, stop)) on_stall();
        }) {}

  void note_progress() { quiet_ticks_.store(0, std::memory_order_relaxed); }
  void set_busy(bool busy) { busy_.store(busy, std::memory_order_relaxed); }

 private:
  // It counts ticks and not time, so a process that was suspended as a whole has not stalled.
  bool finds_stall(std::chrono::duration<double> limit, const std::stop_token& stop) {
    constexpr int kTicks = 8;
    std::mutex mutex;
    std::condition_variable_any never;
    std::unique_lock lock(mutex);
    while (!never.wait_for(lock, stop, limit / kTicks, [&] { return stop.stop_requested(); })) {
      if (!busy_) note_progress();
      if (++quiet_ticks_ > kTicks + 1) return true;
    }
    return false;
  }

  std::atomic<int> quiet_ticks_ = 0;
  std::atomic<bool> busy_ = false;
  std::jthread thread_;
};

}  // namespace plait
