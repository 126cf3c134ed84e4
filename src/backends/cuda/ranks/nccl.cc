// NCCL is opened at run time: it is ten times Plait's size, and one GPU does not need it.
#include "backends/cuda/ranks/nccl.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <thread>

#include "backends/cuda/backend.h"
#include "base/error.h"
#include "base/format.h"
#include "base/log.h"

namespace plait::cuda {
namespace {

constexpr const char* kLibrary = "libnccl.so.2";
constexpr int kBytesType = 0;   // ncclInt8
constexpr int kInProgress = 7;  // ncclInProgress
constexpr std::chrono::milliseconds kWatchInterval{100};

struct GroupId {
  std::array<char, 128> bytes;
};

using Comm = void*;

// The few functions that Plait calls.
class Nccl {
  void* library_ = dlopen(kLibrary, RTLD_NOW);

  template <typename Function>
  Function* find(const char* name) const {
    void* function = library_ == nullptr ? nullptr : dlsym(library_, name);
    if (function != nullptr) return reinterpret_cast<Function*>(function);
    throw ConfigError(
        str("Several GPUs need NCCL 2.18 or later, and {} cannot be used ({}). Install it, as the "
            "system's libnccl2 or with `pip install nvidia-nccl-cu13`, and put its folder in "
            "LD_LIBRARY_PATH.",
            kLibrary, dlerror()));
  }

 public:
  using Send = int(const void*, size_t, int, int, Comm, cudaStream_t);
  using Gather = int(const void*, void*, size_t, int, Comm, cudaStream_t);

  int (*const make_id)(GroupId*) = find<int(GroupId*)>("ncclGetUniqueId");
  int (*const join)(Comm*, int, GroupId,
                    int) = find<int(Comm*, int, GroupId, int)>("ncclCommInitRank");
  int (*const abort)(Comm) = find<int(Comm)>("ncclCommAbort");
  int (*const async_status)(Comm, int*) = find<int(Comm, int*)>("ncclCommGetAsyncError");
  int (*const begin_group)() = find<int()>("ncclGroupStart");
  int (*const end_group)() = find<int()>("ncclGroupEnd");
  Send* const send = find<Send>("ncclSend");
  Send* const receive = find<Send>("ncclRecv");
  Gather* const all_gather = find<Gather>("ncclAllGather");
  const char* (*const describe)(int) = find<const char*(int)>("ncclGetErrorString");
  const char* (*const last_error)(Comm) = find<const char*(Comm)>("ncclGetLastError");
};

const Nccl& nccl() {
  static const Nccl library;
  return library;
}

std::string describe(int status) {
  return str("NCCL failed: {}. {} NCCL_DEBUG=WARN tells more.", nccl().describe(status),
             nccl().last_error(nullptr));
}

void require(int status) {
  if (status != 0) throw DeviceError(describe(status));
}

// A network's error fails no call: the kernel waits for ever, and NCCL tells only if it is asked.
// An abort would let that step end with wrong values, so the end is left to --step-timeout.
void log_async_error(const std::stop_token& stop, Comm comm) {
  for (int status = 0; !stop.stop_requested(); std::this_thread::sleep_for(kWatchInterval)) {
    if (nccl().async_status(comm, &status) == 0 && status != 0 && status != kInProgress)
      return log_error("{}", describe(status));
  }
}

class NcclTransport final : public Transport {
 public:
  NcclTransport(Queue& queue, const GroupId& id, int size, int rank)
      : queue_(queue), size_(size), rank_(rank) {
    require(nccl().join(&comm_, size, id, rank));
    watcher_ = std::jthread(log_async_error, comm_);
  }
  // Unlike an orderly end, this does not wait for other ranks, which may be gone.
  ~NcclTransport() override {
    cudaStreamSynchronize(queue_.stream());
    watcher_ = {};
    nccl().abort(comm_);
  }
  NcclTransport(const NcclTransport&) = delete;
  NcclTransport& operator=(const NcclTransport&) = delete;

  void all_gather(const void* from, void* to, size_t bytes) override {
    require(nccl().all_gather(from, to, bytes, kBytesType, comm_, queue_.stream()));
    queue_.barrier();
  }

  void all_to_all(const void* from, void* to, size_t bytes) override {
    together([&] {
      for (int peer = 0; peer < size_; ++peer) {
        queue(nccl().send, static_cast<const std::byte*>(from) + peer * bytes, bytes, peer);
        queue(nccl().receive, static_cast<std::byte*>(to) + peer * bytes, bytes, peer);
      }
    });
  }

  void shift(std::span<const std::byte> from, std::span<std::byte> to) override {
    together([&] {
      queue(nccl().send, from.data(), from.size(), (rank_ + 1) % size_);
      queue(nccl().receive, to.data(), to.size(), (rank_ + size_ - 1) % size_);
    });
  }

 private:
  void queue(Nccl::Send* call, const void* data, size_t bytes, int peer) {
    if (bytes > 0) require(call(data, bytes, kBytesType, peer, comm_, queue_.stream()));
  }

  template <typename Calls>
  void together(const Calls& calls) {
    require(nccl().begin_group());
    calls();
    require(nccl().end_group());
    queue_.barrier();
  }

  Queue& queue_;
  int size_;
  int rank_;
  Comm comm_ = nullptr;
  std::jthread watcher_;
};

}  // namespace

std::string name_group() {
  GroupId id{};
  require(nccl().make_id(&id));
  return {id.bytes.begin(), id.bytes.end()};
}

std::unique_ptr<Transport> join_nccl(Queue& queue, Device& device, const std::string& name,
                                     int size, int rank) {
  GroupId id{};
  PLAIT_CHECK(name.size() == id.bytes.size());
  std::ranges::copy(name, id.bytes.begin());
  auto transport = std::make_unique<NcclTransport>(queue, id, size, rank);

  // NCCL connects, and takes its memory, at first use. That must be before the cache is sized.
  constexpr size_t kLargeBytes = size_t{8} << 20;
  const Buffer from = device.allocate(size * kLargeBytes);
  const Buffer to = device.allocate(size * kLargeBytes);
  for (const size_t bytes : {size_t{256}, kLargeBytes}) {
    transport->all_gather(from.get(), to.get(), bytes);
    transport->all_to_all(from.get(), to.get(), bytes);
  }
  device.synchronize();
  return transport;
}

}  // namespace plait::cuda
