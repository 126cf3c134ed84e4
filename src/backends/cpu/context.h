// What every op works with.
#pragma once

#include <cstddef>

#include "backends/cpu/kernels.h"
#include "base/portable.h"
#include "base/thread_pool.h"
#include "ops/scratch.h"

namespace plait::cpu {

struct Context {
  const Kernels& kernels;
  ThreadPool& pool;
  Scratch& scratch;

  // Calls work(first, end, thread) for runs of up to `run` items that cover [0, items).
  template <typename Work>
  void for_runs(int items, int run, const Work& work) const {
    pool.run(ceil_div(items, run), [&](int task, int thread) {
      work(task * run, items - task * run < run ? items : (task + 1) * run, thread);
    });
  }
};

// Rows to a task, for work that is too light to be worth a thread for each.
inline constexpr int kRowsPerTask = 16;

// A scratch array for each thread, on cache lines of its own.
template <typename T>
class PerThread {
 public:
  PerThread(const Context& context, Scratch::Scope& scope, size_t count)
      : stride_(round_up(count, 64)),
        data_(scope.take_array<T>(stride_ * context.pool.threads())) {}

  T* operator[](int thread) const { return data_ + thread * stride_; }

 private:
  size_t stride_;
  T* data_;
};

}  // namespace plait::cpu
