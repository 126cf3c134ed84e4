#include "base/thread_pool.h"

#include <gtest/gtest.h>

#include <atomic>
#include <latch>
#include <limits>
#include <vector>

namespace plait {
namespace {

TEST(ThreadPool, RunsEachTaskOnceWithItsThreadToItself) {
  for (const int threads : {1, 2, 7}) {
    ThreadPool pool(threads);
    std::vector<std::atomic<int>> busy(threads);
    for (int job = 0; job < 3000; ++job) {
      std::vector<int> runs(job % 23);
      pool.run(job % 23, [&](int task, int thread) {
        EXPECT_EQ(busy.at(thread)++, 0);
        ++runs.at(task);
        --busy[thread];
      });
      ASSERT_EQ(runs, std::vector<int>(job % 23, 1));
    }
  }
}

// No task ends until all have begun, so a thread that slept through a job would hang this.
TEST(ThreadPool, WakesEveryThreadAndEachFlushesSubnormals) {
  constexpr int kThreads = 4;
  const volatile float smallest = std::numeric_limits<float>::min();
  ThreadPool pool(kThreads);
  for (int job = 0; job < 5; ++job) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    std::latch begun(kThreads);
    std::vector<float> halves(kThreads, 1);
    pool.run(kThreads, [&](int /*task*/, int thread) {
      begun.arrive_and_wait();
      halves[thread] = smallest / 2;
    });
    EXPECT_EQ(halves, std::vector<float>(kThreads, 0));
  }
  EXPECT_GT(smallest / 2, 0) << "The caller's own arithmetic must be left as it was.";
}

}  // namespace
}  // namespace plait
