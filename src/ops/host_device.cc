#include "ops/host_device.h"

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <fstream>
#include <optional>

#include "base/error.h"
#include "base/format.h"

namespace plait {
namespace {

// The rest of the first line of `path` that starts with `key`, from its first letter or digit.
std::optional<std::string> read_field(const char* path, std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with(key)) continue;
    const size_t start = line.find_first_not_of(" \t:", key.size());
    if (start != std::string::npos) return line.substr(start);
  }
  return std::nullopt;
}

std::optional<size_t> read_number(const char* path, std::string_view key = {}) {
  const auto field = read_field(path, key);
  if (!field || field->front() < '0' || field->front() > '9') return std::nullopt;
  return std::stoull(*field);
}

class HostEvent final : public Event {
 public:
  void record() override { time_ = std::chrono::steady_clock::now(); }
  bool done() const override { return true; }
  void wait() const override {}
  double seconds_since(const Event& earlier) const override {
    return std::chrono::duration<double>(time_ - static_cast<const HostEvent&>(earlier).time_)
        .count();
  }

 private:
  std::chrono::steady_clock::time_point time_;
};

class HostDevice final : public Device {
 public:
  std::string name() const override {
    return read_field("/proc/cpuinfo", "model name").value_or("CPU");
  }
  bool is_host() const override { return true; }

  MemoryInfo memory() const override {
    MemoryInfo info{read_number("/proc/meminfo", "MemTotal").value_or(0) * 1024,
                    read_number("/proc/meminfo", "MemAvailable").value_or(0) * 1024};
    if (const auto limit = read_number("/sys/fs/cgroup/memory.max")) {
      // The page cache counts towards the limit too, but gives way.
      const size_t used = read_number("/sys/fs/cgroup/memory.stat", "anon ").value_or(0);
      info.total_bytes = std::min(info.total_bytes, *limit);
      info.free_bytes = std::min(info.free_bytes, *limit - std::min(used, *limit));
    }
    return info;
  }

  Buffer allocate(size_t bytes) override {
    bytes = std::max<size_t>(bytes, 1);
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) {
      throw ConfigError(str("The system refused {} of memory. Free some, or use a smaller model.",
                            format_bytes(bytes)));
    }
    madvise(memory, bytes, MADV_HUGEPAGE);  // A hint: streaming weights misses the TLB without it.
    return {memory, [bytes](void* mapped) { munmap(mapped, bytes); }};
  }
  Buffer allocate_pinned(size_t bytes) override { return allocate(bytes); }

  void copy(void* to, const void* from, size_t bytes) override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }
  void copy_blocks(const BlockCopies& copies) override {
    for (const BlockCopy& block : copies.blocks) {
      copy(copies.target(block), copies.source(block), copies.block_bytes);
    }
  }
  void transfer_blocks(const BlockCopies& copies) override { copy_blocks(copies); }
  void fill(void* to, uint8_t value, size_t bytes) override { std::memset(to, value, bytes); }
  void synchronize() override {}
  std::unique_ptr<Event> make_event() override { return std::make_unique<HostEvent>(); }
  std::unique_ptr<Graph> capture(const std::function<void()>& /*work*/) override { return nullptr; }
};

}  // namespace

std::unique_ptr<Device> make_host_device() { return std::make_unique<HostDevice>(); }

}  // namespace plait
