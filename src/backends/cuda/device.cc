#include "backends/cuda/device.h"

#include <algorithm>

#include "backends/cuda/memory.h"
#include "base/error.h"
#include "base/format.h"

namespace plait::cuda {
namespace {

// Up to this size a kernel copies sooner than the copy engine can be handed the work and back.
constexpr size_t kKernelCopyBytes = size_t{256} << 10;

bool kernels_reach(const void* address) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, address));
  return attributes.devicePointer == address && attributes.type != cudaMemoryTypeUnregistered;
}

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(Queue& queue) : queue_(queue) { check(cudaEventCreate(&event_)); }
  ~CudaEvent() override { cudaEventDestroy(event_); }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;

  void record() override {
    // Inside a capture, a plain record would only order nodes and keep no time.
    cudaStreamCaptureStatus status{};
    check(cudaStreamIsCapturing(queue_.stream(), &status));
    check(cudaEventRecordWithFlags(event_, queue_.stream(),
                                   status == cudaStreamCaptureStatusActive
                                       ? cudaEventRecordExternal
                                       : cudaEventRecordDefault));
    queue_.barrier();
  }

  bool done() const override {
    const cudaError_t status = cudaEventQuery(event_);
    if (status == cudaErrorNotReady) return false;
    check(status);
    return true;
  }

  void wait() const override { check(cudaEventSynchronize(event_)); }

  double seconds_since(const Event& earlier) const override {
    float milliseconds = 0;
    check(
        cudaEventElapsedTime(&milliseconds, static_cast<const CudaEvent&>(earlier).event_, event_));
    return milliseconds * 1e-3;
  }

 private:
  Queue& queue_;
  cudaEvent_t event_ = nullptr;
};

class CudaGraph final : public Graph {
 public:
  CudaGraph(Queue& queue, cudaGraph_t graph) : queue_(queue) {
    const cudaError_t status = cudaGraphInstantiate(&executable_, graph);
    cudaGraphDestroy(graph);
    check(status);
    check(cudaGraphUpload(executable_, queue_.stream()));
  }
  ~CudaGraph() override { cudaGraphExecDestroy(executable_); }
  CudaGraph(const CudaGraph&) = delete;
  CudaGraph& operator=(const CudaGraph&) = delete;

  void replay() override {
    check(cudaGraphLaunch(executable_, queue_.stream()));
    queue_.barrier();
  }

 private:
  Queue& queue_;
  cudaGraphExec_t executable_ = nullptr;
};

}  // namespace

std::string CudaDevice::name() const {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, current_device()));
  return properties.name;
}

MemoryInfo CudaDevice::memory() const {
  MemoryInfo info;
  check(cudaMemGetInfo(&info.free_bytes, &info.total_bytes));
  return info;
}

Buffer CudaDevice::allocate(size_t bytes) {
  void* address = nullptr;
  const cudaError_t status = cudaMalloc(&address, std::max<size_t>(bytes, 1));
  if (status == cudaErrorMemoryAllocation) {
    throw ConfigError(
        str("The GPU has {} free, and {} more are needed. Stop other programs that use it, or "
            "choose a smaller model.",
            format_bytes(memory().free_bytes), format_bytes(bytes)));
  }
  check(status);
  return {address, cudaFree};
}

Buffer CudaDevice::allocate_pinned(size_t bytes) {
  void* address = nullptr;
  const cudaError_t status =
      cudaHostAlloc(&address, std::max<size_t>(bytes, 1), cudaHostAllocMapped);
  if (status == cudaErrorMemoryAllocation) {
    throw ConfigError(
        str("The host cannot pin {} of memory. Free some, or lower "
            "--kv-offloading-size.",
            format_bytes(bytes)));
  }
  check(status);
  return {address, cudaFreeHost};
}

void CudaDevice::copy(void* to, const void* from, size_t bytes) {
  if (bytes == 0) return;
  const bool whole_words =
      (reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | bytes) % 4 == 0;
  if (bytes <= kKernelCopyBytes && whole_words && kernels_reach(to) && kernels_reach(from)) {
    copy_words(queue_, to, from, bytes);
  } else {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, queue_.stream()));
  }
  queue_.barrier();
}

void CudaDevice::copy_blocks(const BlockCopies& copies) {
  cuda::copy_blocks(queue_, copies);
  queue_.barrier();
}

void CudaDevice::transfer_blocks(const BlockCopies& copies) {
  // With too many pending, the driver would block, and hold up the thread that launches steps.
  constexpr int kMostPending = 128;
  int pending = 0;
  for (const BlockCopy& block : copies.blocks) {
    check(cudaMemcpyAsync(copies.target(block), copies.source(block), copies.block_bytes,
                          cudaMemcpyDefault, cudaStreamPerThread));
    if (++pending % kMostPending == 0) check(cudaStreamSynchronize(cudaStreamPerThread));
  }
  check(cudaStreamSynchronize(cudaStreamPerThread));
}

void CudaDevice::fill(void* to, uint8_t value, size_t bytes) {
  check(cudaMemsetAsync(to, value, bytes, queue_.stream()));
  queue_.barrier();
}

void CudaDevice::synchronize() { check(cudaStreamSynchronize(queue_.stream())); }

std::unique_ptr<Event> CudaDevice::make_event() { return std::make_unique<CudaEvent>(queue_); }

std::unique_ptr<Graph> CudaDevice::capture(const std::function<void()>& work) {
  check(cudaStreamBeginCapture(queue_.stream(), cudaStreamCaptureModeThreadLocal));
  queue_.barrier();
  cudaGraph_t graph = nullptr;
  try {
    work();
  } catch (...) {
    if (cudaStreamEndCapture(queue_.stream(), &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  queue_.barrier();
  check(cudaStreamEndCapture(queue_.stream(), &graph));
  return std::make_unique<CudaGraph>(queue_, graph);
}

double CudaDevice::measure_read_bytes_per_second() {
  const size_t bytes = std::min(size_t{2} << 30, memory().free_bytes / 2) / 4096 * 4096;
  const Buffer buffer = allocate(bytes);
  fill(buffer.get(), 1, bytes);
  const auto start = make_event();
  const auto end = make_event();
  double best = 0;
  for (int pass = 0; pass < 4; ++pass) {
    start->record();
    read_through(queue_, buffer.get(), bytes);
    end->record();
    end->wait();
    best = std::max(best, static_cast<double>(bytes) / end->seconds_since(*start));
  }
  return best;
}

}  // namespace plait::cuda
