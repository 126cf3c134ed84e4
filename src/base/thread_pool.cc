#include "base/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <fstream>
#include <string>
#include <system_error>

#include "base/error.h"
#include "base/portable.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace plait {
namespace {

constexpr auto kSpinTime = std::chrono::microseconds(100);

// On x86 a subnormal result costs a hundred cycles, and decaying state makes many of them.
class FlushToZero {
#ifdef __x86_64__
 public:
  FlushToZero() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  ~FlushToZero() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

template <typename Ready>
void await(const std::atomic<int>& counter, Ready ready) {
  if (ready(counter.load())) return;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (int seen = counter.load(); !ready(seen); seen = counter.load()) {
    if (std::chrono::steady_clock::now() < deadline) {
#ifdef __x86_64__
      _mm_pause();
#endif
    } else {
      counter.wait(seen);
    }
  }
}

}  // namespace

int usable_cores() {
  cpu_set_t allowed;
  int64_t cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                      ? CPU_COUNT(&allowed)
                      : std::thread::hardware_concurrency();
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream limit("/sys/fs/cgroup/cpu.max"); limit >> quota >> period) {  // Or "max".
    cores = std::min(cores, ceil_div(quota, period));
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

ThreadPool::ThreadPool(int threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (const std::system_error& error) {
    stop();
    throw ConfigError("The system refused to start " + std::to_string(threads) + " threads (" +
                      error.what() + "). Use fewer, or raise the limit on processes.");
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  unclaimed_ = threads();  // More than the workers can take before each sees `stopping_`.
  unclaimed_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run_job(const Job& job) {
  [[maybe_unused]] const FlushToZero flush;
  if (job.tasks <= 1 || workers_.empty()) {
    for (int task = 0; task < job.tasks; ++task) job.call(job.work, task, 0);
    return;
  }
  job_ = job;
  unfinished_ = job.tasks;
  unclaimed_ = job.tasks;
  unclaimed_.notify_all();
  drain(0);
  await(unfinished_, [](int tasks) { return tasks == 0; });
}

void ThreadPool::serve(int thread) {
  [[maybe_unused]] const FlushToZero flush;
  while (!stopping_) {
    await(unclaimed_, [](int tasks) { return tasks > 0; });
    drain(thread);
  }
}

void ThreadPool::drain(int thread) {
  int finished = 0;
  for (int left = unclaimed_--; left > 0 && !stopping_; left = unclaimed_--) {
    job_.call(job_.work, job_.tasks - left, thread);
    ++finished;
  }
  if (finished > 0 && unfinished_.fetch_sub(finished) == finished) unfinished_.notify_one();
}

}  // namespace plait
