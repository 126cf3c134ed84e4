// A GPU as a Device.
#pragma once

#include "backends/cuda/queue.h"
#include "ops/device.h"

namespace plait::cuda {

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(Queue& queue) : queue_(queue) {}

  std::string name() const override;
  bool is_host() const override { return false; }
  MemoryInfo memory() const override;

  Buffer allocate(size_t bytes) override;
  Buffer allocate_pinned(size_t bytes) override;

  void copy(void* to, const void* from, size_t bytes) override;
  void copy_blocks(const BlockCopies& copies) override;
  void transfer_blocks(const BlockCopies& copies) override;
  void fill(void* to, uint8_t value, size_t bytes) override;
  void synchronize() override;
  std::unique_ptr<Event> make_event() override;
  std::unique_ptr<Graph> capture(const std::function<void()>& work) override;

  double measure_read_bytes_per_second();

 private:
  Queue& queue_;
};

}  // namespace plait::cuda
