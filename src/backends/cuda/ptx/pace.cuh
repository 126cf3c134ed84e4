// Spreads fetches over time. Memory serves requests in order, so bytes that are asked for early and
// all at once would hold up the small reads that the running kernels wait on.
#pragma once

#include "backends/cuda/ptx/common.cuh"

namespace plait::cuda {

// Of all blocks together: about what an H100's memory delivers.
inline constexpr int kMemoryBytesPerCycle = 1500;

// A turn falls due every `period` cycles, the first of them after `delay`.
class Pace {
 public:
  __device__ explicit Pace(int period, int delay = 0)
      : period_(period), due_(cycle_count() + delay) {}

  // For many blocks that start together, and should not all ask at the same moments.
  __device__ static Pace staggered(int period) {
    return Pace(period, period / 16 * static_cast<int>(blockIdx.x % 16));
  }

  __device__ bool early() const { return static_cast<int32_t>(due_ - cycle_count()) > 0; }

  __device__ void wait() const {
    while (early()) {
    }
  }

  __device__ void advance() { due_ += period_; }

 private:
  // It wraps around every few seconds.
  __device__ static uint32_t cycle_count() { return static_cast<uint32_t>(clock()); }

  int period_;
  uint32_t due_;
};

__device__ __forceinline__ void spin_for(int cycles) { Pace(0, cycles).wait(); }

}  // namespace plait::cuda
