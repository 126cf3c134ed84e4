// The cache's tier in pinned host memory, and the transfers to and from it. They run on threads of
// their own, beside the steps.
#pragma once

#include <cstddef>
#include <future>

#include "cache/cache.h"
#include "ops/device.h"

namespace plait {

class Offloader {
 public:
  // The arena must outlive it.
  Offloader(Device& device, void* arena, size_t block_bytes, int host_blocks);

  // Tells the cache of transfers that have ended, and starts those that it asks for. True if
  // any had ended.
  bool exchange(Cache& cache);
  // Returns when a transfer ends, or after a moment.
  void pause() const;

  uint64_t moved_blocks(Tier to) const { return moved_blocks_[to]; }

 private:
  Device& device_;
  size_t block_bytes_;
  Buffer host_memory_;
  ByTier<void*> memory_;
  ByTier<uint64_t> moved_blocks_{};
  ByTier<std::future<void>> transfers_;  // Last, since destroying one waits for it.
};

}  // namespace plait
