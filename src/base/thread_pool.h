// Threads that share out the tasks of one short job.
#pragma once

#include <atomic>
#include <thread>
#include <vector>

namespace plait {

// The cores that this process may run on, or its cgroup's CPU quota if that is less.
int usable_cores();

// The caller works too, and then waits only for tasks that have begun, never for a thread to wake.
// So a thread that a busy machine does not schedule holds nothing up, as it would at a barrier.
// Idle threads spin for about the gap between two ops, and then sleep.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls work(task, thread) once for each task in [0, tasks), beginning them in order. `work` must
  // not throw or use the pool. Its subnormal results are flushed to zero, on every thread alike.
  template <typename Work>
  void run(int tasks, const Work& work) {
    run_job({.tasks = tasks, .work = &work, .call = [](const void* erased, int task, int thread) {
               (*static_cast<const Work*>(erased))(task, thread);
             }});
  }

 private:
  struct Job {
    int tasks = 0;
    const void* work = nullptr;
    void (*call)(const void* work, int task, int thread) = nullptr;
  };

  void run_job(const Job& job);
  void serve(int thread);
  void drain(int thread);
  void stop();

  Job job_;  // Read only by a thread that holds one of its tasks.
  std::atomic<bool> stopping_ = false;
  std::vector<std::thread> workers_;
  alignas(64) std::atomic<int> unclaimed_ = 0;  // Threads that lose a race take it below zero.
  alignas(64) std::atomic<int> unfinished_ = 0;
};

}  // namespace plait
