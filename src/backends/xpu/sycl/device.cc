#include "backends/xpu/sycl/device.h"

#include <algorithm>
#include <cstring>

#include "base/log.h"

namespace plait::xpu {
namespace {

constexpr size_t kAlignmentBytes = 256;
constexpr size_t kBounceBytes = size_t{16} << 20;
// Up to this size a kernel copies, which spares the queue a trip to the copy engine and back.
constexpr size_t kKernelCopyBytes = size_t{256} << 10;
constexpr int kThreads = kLanes * kMostSubGroups;

using Words = Chunk<uint32_t>;

class SyclEvent final : public Event {
 public:
  explicit SyclEvent(Queue& queue) : queue_(queue) {}

  void record() override {
    // A tag cannot be a graph's node.
    queue_.interject([this] {
      checked([&] {
        sycl::queue& queue = queue_.native();
        event_ = queue.has_property<sycl::property::queue::enable_profiling>()
                     ? queue.single_task([] {})
                     : oneapi::submit_profiling_tag(queue);
      });
    });
  }

  bool done() const override {
    return checked([&] {
      return event_.get_info<sycl::info::event::command_execution_status>() ==
             sycl::info::event_command_status::complete;
    });
  }

  void wait() const override {
    checked([&] { event_.wait_and_throw(); });
  }

  double seconds_since(const Event& earlier) const override {
    return 1e-9 * static_cast<double>(nanoseconds() -
                                      static_cast<const SyclEvent&>(earlier).nanoseconds());
  }

 private:
  int64_t nanoseconds() const {
    return checked(
        [&] { return event_.get_profiling_info<sycl::info::event_profiling::command_end>(); });
  }

  Queue& queue_;
  mutable sycl::event event_;
};

}  // namespace

SyclDevice::SyclDevice(Queue& queue)
    : queue_(queue),
      transfers_(checked([&] {
        return sycl::queue(queue.native().get_context(), queue.native().get_device(),
                           sycl::property::queue::in_order());
      })),
      bounce_(allocate_pinned(kBounceBytes)) {}

MemoryInfo SyclDevice::memory() const {
  return checked([&]() -> MemoryInfo {
    namespace info = sycl::info::device;
    const sycl::device device = transfers_.get_device();
    // The cache is one allocation, and the CPU's runtime allows only a part of the host's memory.
    const size_t total = runs_on_cpu() ? device.get_info<info::max_mem_alloc_size>()
                                       : device.get_info<info::global_mem_size>();
    const size_t unused = total - std::min<size_t>(total, allocated_bytes_);
    if (!device.has(sycl::aspect::ext_intel_free_memory)) return {total, unused};
    return {total, std::min<size_t>(
                       unused, device.get_info<sycl::ext::intel::info::device::free_memory>())};
  });
}

Buffer SyclDevice::own(void* address, size_t device_bytes) {
  allocated_bytes_ += device_bytes;
  return {address, [this, device_bytes](void* freed) {
            allocated_bytes_ -= device_bytes;
            try {
              queue_.native().wait();  // Freeing does not wait for the kernels that use it.
              sycl::free(freed, transfers_);
            } catch (const sycl::exception& error) {
              log_debug("The device's memory could not be freed: {}", error.what());
            }
          }};
}

Buffer SyclDevice::allocate(size_t bytes) {
  const size_t most = transfers_.get_device().get_info<sycl::info::device::max_mem_alloc_size>();
  if (bytes > most) {
    throw ConfigError(
        str("{} allows {} in one allocation, and {} are needed. Lower --gpu-memory-utilization, or "
            "choose a smaller model.",
            name(), format_bytes(most), format_bytes(bytes)));
  }
  void* address = checked([&] {
    return sycl::aligned_alloc_device(kAlignmentBytes, std::max<size_t>(bytes, 1), transfers_);
  });
  if (address == nullptr) {
    throw ConfigError(
        str("{} has {} free, and {} more are needed. Stop other programs that use it, or choose a "
            "smaller model.",
            name(), format_bytes(memory().free_bytes), format_bytes(bytes)));
  }
  return own(address, bytes);
}

Buffer SyclDevice::allocate_pinned(size_t bytes) {
  void* address = checked([&] {
    return sycl::aligned_alloc_host(kAlignmentBytes, std::max<size_t>(bytes, 1), transfers_);
  });
  if (address == nullptr) {
    throw ConfigError(
        str("The host cannot pin {} of memory. Free some, or lower "
            "--kv-offloading-size.",
            format_bytes(bytes)));
  }
  return own(address, 0);
}

bool SyclDevice::kernels_reach(const void* address) const {
  return checked([&] { return sycl::get_pointer_type(address, transfers_.get_context()); }) !=
         sycl::usm::alloc::unknown;
}

void SyclDevice::copy_reachable(void* to, const void* from, size_t bytes) {
  const bool whole_words =
      (reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | bytes) % 4 == 0;
  if (bytes > kKernelCopyBytes || !whole_words)
    return checked([&] { oneapi::memcpy(queue_.native(), to, from, bytes); });
  const auto words = static_cast<int>(bytes / 4);
  queue_.launch_always({ceil_div(words, kThreads)}, kMostSubGroups, [=](Thread thread) {
    const int i = thread.x() * kThreads + thread.index();
    if (i < words) static_cast<uint32_t*>(to)[i] = static_cast<const uint32_t*>(from)[i];
  });
}

void SyclDevice::copy(void* to, const void* from, size_t bytes) {
  if (bytes == 0) return;
  const bool reaches_target = kernels_reach(to);
  const bool reaches_source = kernels_reach(from);
  if (reaches_target && reaches_source) return copy_reachable(to, from, bytes);
  for (size_t done = 0; done < bytes; done += kBounceBytes) {
    const size_t count = std::min(kBounceBytes, bytes - done);
    void* target = static_cast<std::byte*>(to) + done;
    const void* source = static_cast<const std::byte*>(from) + done;
    if (reaches_source) copy_reachable(bounce_.get(), source, count);
    queue_.wait();  // Which also frees the buffer of the last upload.
    std::memcpy(reaches_target ? bounce_.get() : target, reaches_source ? bounce_.get() : source,
                count);
    if (reaches_target) copy_reachable(target, bounce_.get(), count);
  }
}

void SyclDevice::copy_blocks(const BlockCopies& copies) {
  std::array<BlockCopy, 64> some{};  // A kernel's arguments carry them.
  const auto chunks = static_cast<int>(copies.block_bytes / sizeof(Words));
  auto* to = static_cast<Words*>(copies.to);
  const auto* from = static_cast<const Words*>(copies.from);
  for (size_t done = 0; done < copies.blocks.size(); done += some.size()) {
    const auto count = static_cast<int>(std::min(some.size(), copies.blocks.size() - done));
    std::copy_n(&copies.blocks[done], count, some.begin());
    queue_.launch_always({ceil_div(chunks, kThreads), count}, kMostSubGroups, [=](Thread thread) {
      const BlockCopy block = some[thread.y()];
      const int i = thread.x() * kThreads + thread.index();
      if (i < chunks) to[int64_t{block.to} * chunks + i] = from[int64_t{block.from} * chunks + i];
    });
  }
}

void SyclDevice::transfer_blocks(const BlockCopies& copies) {
  checked([&] {
    sycl::event last;
    for (const BlockCopy& block : copies.blocks)
      last = transfers_.memcpy(copies.target(block), copies.source(block), copies.block_bytes);
    last.wait_and_throw();
  });
}

void SyclDevice::fill(void* to, uint8_t value, size_t bytes) {
  if (bytes > 0) checked([&] { oneapi::memset(queue_.native(), to, value, bytes); });
}

std::unique_ptr<Event> SyclDevice::make_event() { return std::make_unique<SyclEvent>(queue_); }

double SyclDevice::measure_read_bytes_per_second() {
  constexpr int kReads = 16;
  constexpr size_t kGroupBytes = sizeof(Words) * kThreads * kReads;
  const size_t groups = std::min(size_t{1} << 30, memory().free_bytes / 2) / kGroupBytes;
  const Buffer buffer = allocate(groups * kGroupBytes);
  auto* chunks = static_cast<Words*>(buffer.get());
  const auto own_chunk = [=](Thread thread, int i) {
    return (size_t{1} * thread.x() * kReads + i) * kThreads + thread.index();
  };
  const Grid grid{static_cast<int>(groups)};
  // Xe2 compresses memory, and would read a constant faster than any weights.
  queue_.launch_always(grid, kMostSubGroups, [=](Thread thread) {
    for (int i = 0; i < kReads; ++i) {
      const size_t at = own_chunk(thread, i);
      chunks[at] = std::bit_cast<Words>(std::array{keyed_bits(0, at), keyed_bits(1, at)});
    }
  });
  const auto start = make_event();
  const auto end = make_event();
  double best = 0;
  for (int pass = 0; pass < 4; ++pass) {
    start->record();
    queue_.launch_always(grid, kMostSubGroups, [=](Thread thread) {
      uint32_t seen = 0;
      for (int i = 0; i < kReads; ++i) {
        const Words words = chunks[own_chunk(thread, i)];
        seen |= words[0] | words[1] | words[2] | words[3];
      }
      if (seen == 0) chunks[0][0] = 1;  // Never, but it keeps the reads.
    });
    end->record();
    end->wait();
    best = std::max(best, static_cast<double>(groups * kGroupBytes) / end->seconds_since(*start));
  }
  return best;
}

}  // namespace plait::xpu
