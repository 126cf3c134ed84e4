// A SYCL device's memory, events and graphs.
#pragma once

#include <atomic>

#include "backends/xpu/sycl/queue.h"

namespace plait::xpu {

class SyclDevice final : public Device {
 public:
  explicit SyclDevice(Queue& queue);

  std::string name() const override { return queue_.card().name; }
  bool is_host() const override { return false; }
  bool runs_on_cpu() const override { return !queue_.card().is_gpu; }
  MemoryInfo memory() const override;

  Buffer allocate(size_t bytes) override;
  Buffer allocate_pinned(size_t bytes) override;

  void copy(void* to, const void* from, size_t bytes) override;
  void copy_blocks(const BlockCopies& copies) override;
  void transfer_blocks(const BlockCopies& copies) override;
  void fill(void* to, uint8_t value, size_t bytes) override;
  void synchronize() override { queue_.wait(); }
  std::unique_ptr<Event> make_event() override;
  std::unique_ptr<Graph> capture(const std::function<void()>& work) override {
    return queue_.capture(work);
  }

  double measure_read_bytes_per_second();

 private:
  Buffer own(void* address, size_t device_bytes);
  bool kernels_reach(const void* address) const;
  void copy_reachable(void* to, const void* from, size_t bytes);

  Queue& queue_;
  sycl::queue transfers_;
  std::atomic<size_t> allocated_bytes_ = 0;
  Buffer bounce_;  // Pinned. Drivers differ in which other host memory they can read.
};

}  // namespace plait::xpu
