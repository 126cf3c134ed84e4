// Each rank has two trays, which it fills in turn. In a round all fill one, meet, and read each
// other's. Nobody can be two rounds ahead, so one meeting for each round is enough.
#include "parallel/shared_memory.h"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <climits>
#include <cstring>
#include <thread>

#include "base/error.h"
#include "base/format.h"

namespace plait {
namespace {

constexpr size_t kTrayBytes = size_t{256} << 10;
constexpr size_t kMappingBytes = size_t{64} << 10;  // A multiple of any system's pages.
constexpr auto kSpinTime = std::chrono::microseconds(500);

struct alignas(64) Meeting {
  std::atomic<uint32_t> arrived;
  std::atomic<uint32_t> number;
  std::atomic<uint32_t> sleepers;
};

struct alignas(64) Tray {
  uint64_t message_bytes;
  alignas(64) std::array<std::byte, kTrayBytes> bytes;
};

size_t region_bytes(const Layout& layout) {
  const size_t trays = size_t{2} * std::max(layout.tensor, layout.pipeline);
  return round_up(sizeof(Meeting) + trays * sizeof(Tray), kMappingBytes);
}

[[noreturn]] void refuse() {
  throw ConfigError(str("The system gives no memory for ranks to share: {}. Use fewer ranks.",
                        std::strerror(errno)));
}

class SharedMemory final : public Transport {
 public:
  SharedMemory(void* region, size_t bytes, int size, int rank)
      : meeting_(static_cast<Meeting*>(region)), bytes_(bytes), size_(size), rank_(rank) {}
  ~SharedMemory() override { munmap(meeting_, bytes_); }
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;

  void all_gather(const void* from, void* to, size_t bytes) override {
    for (size_t done = 0; done < bytes; done += kTrayBytes, ++round_) {
      const size_t count = std::min(kTrayBytes, bytes - done);
      std::copy_n(static_cast<const std::byte*>(from) + done, count, tray(rank_).bytes.data());
      meet();
      for (int peer = 0; peer < size_; ++peer)
        std::copy_n(tray(peer).bytes.data(), count,
                    static_cast<std::byte*>(to) + peer * bytes + done);
    }
  }

  void all_to_all(const void* from, void* to, size_t bytes) override {
    const size_t room = kTrayBytes / size_;
    for (size_t done = 0; done < bytes; done += room, ++round_) {
      const size_t count = std::min(room, bytes - done);
      for (int peer = 0; peer < size_; ++peer) {
        std::copy_n(static_cast<const std::byte*>(from) + peer * bytes + done, count,
                    &tray(rank_).bytes[peer * room]);
      }
      meet();
      for (int peer = 0; peer < size_; ++peer) {
        std::copy_n(&tray(peer).bytes[rank_ * room], count,
                    static_cast<std::byte*>(to) + peer * bytes + done);
      }
    }
  }

  // All stay for as many rounds as the longest message takes.
  void shift(std::span<const std::byte> from, std::span<std::byte> to) override {
    const auto part_of = [](auto all, size_t done) {
      done = std::min(done, all.size());
      return all.subspan(done, std::min(kTrayBytes, all.size() - done));
    };
    size_t longest = 1;
    for (size_t done = 0; done < longest; done += kTrayBytes, ++round_) {
      tray(rank_).message_bytes = from.size();
      std::ranges::copy(part_of(from, done), tray(rank_).bytes.data());
      meet();
      for (int peer = 0; peer < size_; ++peer)
        longest = std::max(longest, tray(peer).message_bytes);
      const Tray& before = tray((rank_ + size_ - 1) % size_);
      PLAIT_CHECK(before.message_bytes == to.size());
      const std::span part = part_of(to, done);
      std::copy_n(before.bytes.data(), part.size(), part.data());
    }
  }

 private:
  Tray& tray(int rank) const {
    return reinterpret_cast<Tray*>(meeting_ + 1)[2 * rank + round_ % 2];
  }

  void futex(int operation, uint32_t value) const {
    syscall(SYS_futex, &meeting_->number, operation, value, nullptr, nullptr, 0);
  }

  void meet() const {
    const uint32_t number = meeting_->number;
    if (++meeting_->arrived == static_cast<uint32_t>(size_)) {
      meeting_->arrived = 0;
      ++meeting_->number;
      if (meeting_->sleepers > 0) futex(FUTEX_WAKE, INT_MAX);
      return;
    }
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (meeting_->number == number) {
      if (std::chrono::steady_clock::now() < deadline) {
        std::this_thread::yield();
        continue;
      }
      ++meeting_->sleepers;
      futex(FUTEX_WAIT, number);
      --meeting_->sleepers;
    }
  }

  Meeting* meeting_;
  size_t bytes_;
  int size_;
  int rank_;
  uint64_t round_ = 0;
};

}  // namespace

// There is a region for each axis and first rank. Those of no group are never touched.
Descriptor make_shared_memory(const Layout& layout) {
  Descriptor memory(memfd_create("plait-ranks", MFD_CLOEXEC));
  const size_t bytes = kAxes.size() * layout.ranks() * region_bytes(layout);
  if (memory.get() < 0 || ftruncate(memory.get(), static_cast<off_t>(bytes)) != 0) refuse();
  return memory;
}

std::unique_ptr<Transport> join_shared_memory(const Descriptor& memory, const Layout& layout,
                                              Axis axis, int rank) {
  const Members members = layout.members(axis, rank);
  const size_t bytes = region_bytes(layout);
  const size_t index = static_cast<size_t>(axis) * layout.ranks() + members.first;
  void* region = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(),
                      static_cast<off_t>(index * bytes));
  if (region == MAP_FAILED) refuse();
  return std::make_unique<SharedMemory>(region, bytes, members.size, members.place_of(rank));
}

}  // namespace plait
