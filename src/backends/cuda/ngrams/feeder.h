// Engram's rows on their way from the host's tables to the GPU, through pinned memory.
//
// Prompts' tokens are known when their step is queued, so a pool of threads gathers their rows
// while the step before runs. Generating rows' tokens are known only on the device: a kernel posts
// them, and a thread that watches the mailbox answers while the first layers run.
#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "backends/cuda/queue.h"
#include "ops/ngrams.h"

namespace plait::cuda {

// In pinned memory. Progress is counted in tables, through all requests of a kind.
struct Mailbox {
  // Written by the device.
  const NgramLookup* lookup = nullptr;
  int32_t rows = 0;
  uint32_t asked = 0;
  uint32_t prompts_begun = 0;  // In steps.
  // Written by the host.
  alignas(128) uint32_t answered = 0;
  alignas(128) uint32_t prompts_ready = 0;
};

// Rows of one kind: for each table, `rows` entries in the host's layout.
struct Tray {
  std::byte* entries = nullptr;
  int rows = 0;
  int pitch = 0;

  static int pitch_of(const NgramLookup& lookup) { return round_up(lookup.format().bytes(), 16); }
  PLAIT_HOST_DEVICE std::byte* entry(int table, int row) const {
    return entries + (int64_t{table} * rows + row) * pitch;
  }
};

class NgramFeeder {
 public:
  NgramFeeder(Queue& queue, Device& device) : queue_(queue), device_(device) {}
  ~NgramFeeder();
  NgramFeeder(const NgramFeeder&) = delete;
  NgramFeeder& operator=(const NgramFeeder&) = delete;

  // A dry run of this sizes the pinned memory, and starts the threads.
  void stage(const StageNgramsArgs& args);
  void take(const TakeNgramsArgs& args);

 private:
  struct Pinned {
    Buffer memory;
    size_t bytes = 0;
  };
  struct Job {
    const NgramLookup* lookup = nullptr;
    uint32_t step = 0;
    Tray tray;
    std::vector<int32_t> tokens;  // [rows, kMostNgramTokens]
  };

  void reserve(const NgramLookup& lookup, int generating, int prompt_rows);
  void grow(Pinned& pinned, size_t bytes);
  void queue_prompts(const NgramLookup& lookup, const Batch& batch);
  void answer_requests(const std::stop_token& stop);
  void run_jobs(const std::stop_token& stop);
  Mailbox* mailbox() const { return static_cast<Mailbox*>(mailbox_.get()); }
  Tray generating_tray(const NgramLookup& lookup, int rows) const;

  Queue& queue_;
  Device& device_;
  Buffer mailbox_;
  Buffer asked_;  // The device's own copy of Mailbox::asked.
  Pinned tokens_;
  Pinned generated_;
  std::array<Pinned, 2> prompts_;
  uint32_t prompt_steps_ = 0;
  uint32_t prompt_tables_ = 0;
  Tray prompt_tray_;  // Of the latest step.

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<Job> jobs_;
  std::atomic<bool> expecting_ = false;  // A request has just been queued.
  std::vector<std::jthread> threads_;
};

}  // namespace plait::cuda
