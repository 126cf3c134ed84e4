#include "runner/offloader.h"

#include <chrono>
#include <vector>

namespace plait {

using namespace std::chrono_literals;

Offloader::Offloader(Device& device, void* arena, size_t block_bytes, int host_blocks)
    : device_(device),
      block_bytes_(block_bytes),
      host_memory_(device.allocate_pinned(host_blocks * block_bytes)),
      memory_{{arena, host_memory_.get()}} {}

bool Offloader::exchange(Cache& cache) {
  bool landed = false;
  for (const Tier to : kTiers) {
    std::future<void>& transfer = transfers_[to];
    if (transfer.valid() && transfer.wait_for(0s) == std::future_status::ready) {
      transfer.get();
      cache.finish_transfer(to);
      landed = true;
    }
    const std::span<const BlockCopy> blocks = cache.start_transfer(to);
    if (blocks.empty()) continue;
    moved_blocks_[to] += blocks.size();
    transfer = std::async(
        std::launch::async, [this, to, copies = std::vector(blocks.begin(), blocks.end())] {
          device_.transfer_blocks({memory_[to], memory_[other_than(to)], block_bytes_, copies});
        });
  }
  return landed;
}

void Offloader::pause() const {
  for (const std::future<void>& transfer : transfers_) {
    if (transfer.valid() && transfer.wait_for(200us) == std::future_status::ready) return;
  }
}

}  // namespace plait
