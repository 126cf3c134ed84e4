// A back end whose device can be made harsher or smaller than the real one beneath it.
#pragma once

#include <atomic>
#include <optional>

#include "base/error.h"
#include "trace/forwarding_backend.h"

namespace plait::test {

class TestDevice final : public Device {
 public:
  explicit TestDevice(Device& inner) : inner_(inner) {}

  bool pose_as_gpu = false;  // For a host device: it claims a queue, and offers graphs.
  std::optional<MemoryInfo> claimed_memory;
  std::atomic<bool> broken = false;  // Copies then throw, as after a device fault.
  std::atomic<bool> stuck = false;   // Copies then wait until it is cleared and notified.
  std::atomic<int> copies = 0;
  std::atomic<int> posed_replays = 0;

  std::string name() const override { return inner_.name(); }
  bool is_host() const override { return inner_.is_host() && !pose_as_gpu; }
  bool runs_on_cpu() const override { return inner_.runs_on_cpu() && !pose_as_gpu; }
  MemoryInfo memory() const override { return claimed_memory.value_or(inner_.memory()); }

  // Full of NaNs and of negative indices, so that a read of what was never written shows.
  Buffer allocate(size_t bytes) override {
    Buffer buffer = inner_.allocate(bytes);
    inner_.fill(buffer.get(), 0xff, bytes);
    return buffer;
  }
  Buffer allocate_pinned(size_t bytes) override { return inner_.allocate_pinned(bytes); }

  void copy(void* to, const void* from, size_t bytes) override {
    if (broken) throw DeviceError("the test broke the device");
    stuck.wait(true);
    ++copies;
    inner_.copy(to, from, bytes);
  }
  void copy_blocks(const BlockCopies& copies) override { inner_.copy_blocks(copies); }
  void transfer_blocks(const BlockCopies& copies) override { inner_.transfer_blocks(copies); }
  void fill(void* to, uint8_t value, size_t bytes) override { inner_.fill(to, value, bytes); }
  void synchronize() override { inner_.synchronize(); }
  std::unique_ptr<Event> make_event() override { return inner_.make_event(); }

  std::unique_ptr<Graph> capture(const std::function<void()>& work) override {
    if (!pose_as_gpu) return inner_.capture(work);
    return std::make_unique<PosedGraph>(work, posed_replays);
  }

 private:
  class PosedGraph final : public Graph {
   public:
    PosedGraph(std::function<void()> work, std::atomic<int>& replays)
        : work_(std::move(work)), replays_(replays) {}
    void replay() override {
      ++replays_;
      work_();
    }

   private:
    std::function<void()> work_;
    std::atomic<int>& replays_;
  };

  Device& inner_;
};

class TestBackend final : public ForwardingBackend {
 public:
  explicit TestBackend(Backend& inner) : ForwardingBackend(inner), device_(inner.device()) {}

  TestDevice& device() override { return device_; }

 private:
  TestDevice device_;
};

}  // namespace plait::test
