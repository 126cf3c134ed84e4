// Letting the host get ahead of the device.
#pragma once

#include "ops/device.h"

namespace plait {

// A small kernel ends before the host can launch the next, so events around it would time the host.
// Behind some busy work, the device finds the whole sequence queued.
class HeadStart {
 public:
  explicit HeadStart(Device& device)
      : device_(device), buffer_(device.is_host() ? nullptr : device.allocate(kBytes)) {}

  // Queues a few milliseconds of work on the fastest GPUs, and nothing on the host.
  void give() {
    if (!buffer_) return;
    for (int pass = 0; pass < kPasses; ++pass) device_.fill(buffer_.get(), 0, kBytes);
  }

 private:
  static constexpr size_t kBytes = size_t{256} << 20;
  static constexpr int kPasses = 48;

  Device& device_;
  Buffer buffer_;
};

}  // namespace plait
