#include "backends/cuda/queue.h"

#include <array>
#include <string_view>

#include "base/error.h"
#include "base/format.h"

namespace plait::cuda {
namespace {

int attribute(cudaDeviceAttr which) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, current_device()));
  return value;
}

}  // namespace

void check(cudaError_t status, std::source_location where) {
  if (status == cudaSuccess) return;
  const std::string_view path = where.file_name();
  throw DeviceError(str("The GPU failed: {} ({} at {}:{}).", cudaGetErrorString(status),
                        cudaGetErrorName(status), path.substr(path.rfind('/') + 1), where.line()));
}

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device));
  return device;
}

Queue::Queue(bool portable)
    : sm_count_(attribute(cudaDevAttrMultiProcessorCount)),
      max_shared_bytes_(attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)),
      hopper_(!portable && attribute(cudaDevAttrComputeCapabilityMajor) == 9) {
  check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
}

Queue::~Queue() { cudaStreamDestroy(stream_); }

void Queue::launch_erased(const void* kernel, const Launch& launch, const void* params) {
  if (launch.grid.x == 0 || launch.grid.y == 0 || launch.grid.z == 0) return;

  const auto [limit, first_launch] = shared_limits_.try_emplace(kernel, 0);
  if (first_launch) {
    // Kernels share a multiprocessor only if they agree on how its memory is split with L1.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared));
  }
  if (launch.shared_bytes > limit->second) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(launch.shared_bytes)));
    limit->second = launch.shared_bytes;
  }

  std::array<cudaLaunchAttribute, 2> attributes{};
  cudaLaunchConfig_t config{.gridDim = launch.grid,
                            .blockDim = dim3(launch.threads),
                            .dynamicSmemBytes = launch.shared_bytes,
                            .stream = stream_,
                            .attrs = attributes.data(),
                            .numAttrs = 0};
  if (hopper_ && overlap_next_) {
    cudaLaunchAttribute& overlap = attributes.at(config.numAttrs++);
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
  }
  if (launch.cluster > 1) {
    cudaLaunchAttribute& cluster = attributes.at(config.numAttrs++);
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(launch.cluster), 1, 1};
  }
  void* argument = const_cast<void*>(params);
  check(cudaLaunchKernelExC(&config, kernel, &argument));
  overlap_next_ = true;
}

}  // namespace plait::cuda
