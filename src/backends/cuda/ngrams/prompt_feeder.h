// Engram's rows for prompts, whose tokens are known when their step is queued. A stream of its own
// has threads gather a table's rows and then copies them to the GPU, while earlier ops run.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "backends/cuda/ngrams/tray.h"
#include "backends/cuda/queue.h"
#include "base/thread_pool.h"

namespace plait::cuda {

class PromptFeeder {
 public:
  PromptFeeder(Queue& queue, Device& device) : queue_(queue), device_(device) {}
  ~PromptFeeder();
  PromptFeeder(const PromptFeeder&) = delete;
  PromptFeeder& operator=(const PromptFeeder&) = delete;

  void reserve(const NgramLookup& lookup, int rows);
  void stage(const NgramLookup& lookup, const Batch& batch);
  void take(int table, Tensor out, bool rounds);

 private:
  struct Job;

  static void gather(void* erased);

  Queue& queue_;
  Device& device_;
  cudaStream_t stream_ = nullptr;
  std::vector<cudaEvent_t> copied_;  // By table.
  std::vector<cudaEvent_t> taken_;
  size_t table_bytes_ = 0;  // A table keeps its place, so steps overlap table by table.
  Buffer pinned_;
  Buffer on_device_;
  int pitch_ = 0;  // Of the latest step.
  std::optional<ThreadPool> pool_;
  std::vector<Gatherer> gatherers_;
};

}  // namespace plait::cuda
