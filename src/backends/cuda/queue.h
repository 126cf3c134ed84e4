// The stream that all kernels run in, and how they are launched.
//
// On Hopper every kernel is a programmatic dependent launch: it may start while those before it
// still run. So a kernel
//  - calls wait_for_previous() before it writes global memory or reads what this step computed, and
//    in any case before it ends, since that is what orders the kernels before it and after it;
//  - may read weights, the Batch, the slot tables and state left by earlier steps before that;
//  - calls allow_next() early, so that its successor can start to fetch weights.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <source_location>
#include <unordered_map>

#include "backends/cuda/lookahead.h"
#include "ops/scratch.h"

namespace plait::cuda {

// Throws DeviceError unless `status` is success.
void check(cudaError_t status, std::source_location where = std::source_location::current());

int current_device();

// The most shared memory that a block can have on every supported GPU. 8.6, 8.9 and 12.x set it.
inline constexpr size_t kPortableSharedBytes = 99 << 10;

struct Launch {
  dim3 grid = {};
  int threads = 0;
  size_t shared_bytes = 0;  // Dynamic. The kernel's limit is raised as needed.
  int cluster = 1;          // Blocks along x. Above 1 only on Hopper.
};

class Queue {
 public:
  // With `portable`, only kernels that every supported GPU can run are used.
  explicit Queue(bool portable);
  ~Queue();
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  cudaStream_t stream() const { return stream_; }
  Scratch& scratch() { return scratch_; }
  Lookahead& lookahead() { return lookahead_; }
  int sm_count() const { return sm_count_; }
  size_t max_shared_bytes() const { return max_shared_bytes_; }
  // Whether wgmma, bulk copies and clusters may be used.
  bool hopper() const { return hopper_; }

  // Does nothing in a dry run, or with an empty grid.
  template <typename Params>
  void launch(void (*kernel)(Params), const Launch& launch, const Params& params) {
    if (!scratch_.measuring()) launch_always(kernel, launch, params);
  }

  // For work that is no op, such as loading weights.
  template <typename Params>
  void launch_always(void (*kernel)(Params), const Launch& launch, const Params& params) {
    launch_erased(reinterpret_cast<const void*>(kernel), launch, &params);
  }

  // The next kernel starts only when everything before it has finished.
  void barrier() { overlap_next_ = false; }

 private:
  void launch_erased(const void* kernel, const Launch& launch, const void* params);

  cudaStream_t stream_ = nullptr;
  Scratch scratch_;
  Lookahead lookahead_;
  int sm_count_ = 0;
  size_t max_shared_bytes_ = 0;
  bool hopper_ = false;
  bool overlap_next_ = false;
  std::unordered_map<const void*, size_t> shared_limits_;
};

}  // namespace plait::cuda
