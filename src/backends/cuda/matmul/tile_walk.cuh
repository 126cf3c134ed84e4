// The tiles that one persistent block takes, in order.
//
// Multiprocessors get unequal shares of the memory's rate, and experts' tiles differ in cost. With
// a counter, a block takes its next tile from those that are left, so all blocks end together.
// Which block makes a tile has no bearing on its bits.
#pragma once

#include "backends/cuda/ptx/hopper.cuh"

namespace plait::cuda {

// In shared memory. The thread that claims is fewer than kCount tiles ahead of the last that reads.
struct Claims {
  static constexpr int kCount = 16;

  uint64_t made[kCount];  // Barriers of one arrival.
  int tiles[kCount];
};

#if PLAIT_HOPPER

class TileWalk {
 public:
  // Without a counter, the blocks take the tiles in turn.
  __device__ TileWalk(int32_t* counter, Claims& claims) : counter_(counter), claims_(claims) {}

  __device__ int index() const { return index_; }

  // One thread of the block calls these two before each advance(). Only the second waits.
  __device__ int claim() const {
    int claimed = 0;
    if (counter_ != nullptr) {  // atomicAdd() would wait here, to share the result with the warp.
      asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], -1;" : "=r"(claimed) : "l"(counter_));
    }
    return claimed;
  }
  __device__ void announce(int claimed) const {
    if (counter_ == nullptr) return;
    claims_.tiles[cursor_.stage] = gridDim.x + claimed;
    cursor_.arrive(claims_.made);
  }

  // By whole warps.
  __device__ void advance() {
    __syncwarp();
    if (counter_ == nullptr) {
      index_ += gridDim.x;
      return;
    }
    cursor_.wait(claims_.made);
    index_ = __shfl_sync(kAllLanes, claims_.tiles[cursor_.stage], 0);
    cursor_.advance();
  }

 private:
  int32_t* counter_;
  Claims& claims_;
  StageCursor<Claims::kCount> cursor_;
  int index_ = blockIdx.x;
};

#endif

}  // namespace plait::cuda
