// A device: its memory, and the one in-order queue that runs its ops.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

namespace plait {

// Owned memory, aligned to 256 bytes. It must not outlive its device.
using Buffer = std::shared_ptr<void>;

struct MemoryInfo {
  size_t total_bytes = 0;
  size_t free_bytes = 0;
};

struct BlockCopy {
  int32_t from = 0;
  int32_t to = 0;
};

// Copies of equal blocks, by index, from one array to another or within one. None overlaps another.
struct BlockCopies {
  void* to = nullptr;
  const void* from = nullptr;
  size_t block_bytes = 0;  // A multiple of 256.
  std::span<const BlockCopy> blocks;

  void* target(const BlockCopy& copy) const {
    return static_cast<std::byte*>(to) + copy.to * block_bytes;
  }
  const void* source(const BlockCopy& copy) const {
    return static_cast<const std::byte*>(from) + copy.from * block_bytes;
  }
};

// A point in the queue.
class Event {
 public:
  virtual ~Event() = default;

  // Moves the event to the queue's current end.
  virtual void record() = 0;
  // Whether everything before the event has run. Never blocks.
  virtual bool done() const = 0;
  virtual void wait() const = 0;
  // By the device's clock. Both events must be done.
  virtual double seconds_since(const Event& earlier) const = 0;
};

// Captured work. A replay reads whatever its buffers hold by then.
class Graph {
 public:
  virtual ~Graph() = default;
  virtual void replay() = 0;
};

// Used by one thread at a time. A device fault surfaces as DeviceError from any later call.
class Device {
 public:
  virtual ~Device() = default;

  // The hardware, for people: "NVIDIA H100 80GB HBM3".
  virtual std::string name() const = 0;
  // True when the device's memory is the host's, and the queue runs work as it is added.
  virtual bool is_host() const = 0;
  // Also true of a queue whose work the CPU does, which is too slow for a GPU's default limits.
  virtual bool runs_on_cpu() const { return is_host(); }
  virtual MemoryInfo memory() const = 0;

  // Contents are undefined. Throws ConfigError when memory is short.
  virtual Buffer allocate(size_t bytes) = 0;
  // Host memory that ops can write to, and that `copy` reaches without making the host wait.
  virtual Buffer allocate_pinned(size_t bytes) = 0;

  // Queues a copy in any direction. With unpinned host memory, it is done with that on return.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  // Queues copies within the device's memory.
  virtual void copy_blocks(const BlockCopies& copies) = 0;
  // Copies to or from pinned memory beside the queue, and waits for that alone. Unlike all other
  // methods, any thread may call it at any time.
  virtual void transfer_blocks(const BlockCopies& copies) = 0;
  virtual void fill(void* to, uint8_t value, size_t bytes) = 0;
  virtual void synchronize() = 0;
  virtual std::unique_ptr<Event> make_event() = 0;

  // Records the ops that `work` queues, without running them. Null on a device without graphs.
  // A device that wraps another may keep `work`, to capture it again while the graph lives.
  virtual std::unique_ptr<Graph> capture(const std::function<void()>& work) = 0;

  // A new buffer with a copy of host memory.
  Buffer upload(const void* from, size_t bytes) {
    Buffer buffer = allocate(bytes);
    copy(buffer.get(), from, bytes);
    return buffer;
  }
};

}  // namespace plait
