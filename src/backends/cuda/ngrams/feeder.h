// Engram's rows on their way from the host's tables to the GPU.
//
// Generating rows' tokens are known only on the device: a kernel posts them, and a thread that
// watches the mailbox answers, in pinned memory, while the first layers run.
#pragma once

#include <atomic>
#include <thread>

#include "backends/cuda/ngrams/exchange.h"
#include "backends/cuda/ngrams/prompt_feeder.h"

namespace plait::cuda {

class NgramFeeder {
 public:
  // A watcher that `yields` lets other threads have its core between two looks.
  NgramFeeder(Queue& queue, Device& device, bool yields)
      : queue_(queue), device_(device), yields_(yields), prompts_(queue, device) {}
  ~NgramFeeder();
  NgramFeeder(const NgramFeeder&) = delete;
  NgramFeeder& operator=(const NgramFeeder&) = delete;

  // A dry run of this sizes the memory, and starts the threads.
  void stage(const StageNgramsArgs& args);
  void take(const TakeNgramsArgs& args);

 private:
  struct Pinned {
    Buffer memory;
    size_t bytes = 0;
  };

  void reserve(const NgramLookup& lookup, int rows);
  void grow(Pinned& pinned, size_t bytes);
  void answer_requests(const std::stop_token& stop);
  Mailbox* mailbox() const { return static_cast<Mailbox*>(mailbox_.get()); }
  Tray tray_of(const NgramLookup& lookup, int table, int rows) const;

  Queue& queue_;
  Device& device_;
  bool yields_;
  PromptFeeder prompts_;
  Buffer mailbox_;
  Buffer asked_;  // The device's own copy of Mailbox::asked.
  Pinned tokens_;
  Pinned answers_;
  std::atomic<bool> expecting_ = false;  // A request has just been queued.
  std::jthread watcher_;
};

}  // namespace plait::cuda
