// The base of devices that wrap another, for the sake of its graphs.
#pragma once

#include "ops/device.h"

namespace plait {

class ForwardingDevice : public Device {
 public:
  explicit ForwardingDevice(Device& inner) : inner_(inner) {}

  std::string name() const override { return inner_.name(); }
  bool is_host() const override { return inner_.is_host(); }
  bool runs_on_cpu() const override { return inner_.runs_on_cpu(); }
  MemoryInfo memory() const override { return inner_.memory(); }
  Buffer allocate(size_t bytes) override { return inner_.allocate(bytes); }
  Buffer allocate_pinned(size_t bytes) override { return inner_.allocate_pinned(bytes); }
  void copy(void* to, const void* from, size_t bytes) override { inner_.copy(to, from, bytes); }
  void copy_blocks(const BlockCopies& copies) override { inner_.copy_blocks(copies); }
  void transfer_blocks(const BlockCopies& copies) override { inner_.transfer_blocks(copies); }
  void fill(void* to, uint8_t value, size_t bytes) override { inner_.fill(to, value, bytes); }
  void synchronize() override { inner_.synchronize(); }
  std::unique_ptr<Event> make_event() override { return inner_.make_event(); }
  std::unique_ptr<Graph> capture(const std::function<void()>& work) override {
    return inner_.capture(work);
  }

 protected:
  Device& inner_;
};

}  // namespace plait
