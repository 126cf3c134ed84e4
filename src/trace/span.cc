#include "trace/span.h"

#include <nvtx3/nvToolsExt.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <mutex>

namespace plait::trace {
namespace {

// They are taken with each step, and a server may well tokenise for long without one.
constexpr size_t kMostKept = 1 << 16;

struct HostLog {
  std::atomic<bool> keeps = false;
  std::mutex mutex;
  std::vector<Span> spans;
};

constinit HostLog host_log;

}  // namespace

int64_t now_ns() {
  const auto read = []<typename Clock>(Clock) {
    return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
  };
  static const int64_t offset =
      read(std::chrono::system_clock()) - read(std::chrono::steady_clock());
  return offset + read(std::chrono::steady_clock());
}

NamedRange::NamedRange(const char* name) {
  // Left to the first call, NVTX fills its table of functions while other threads read it.
  static std::once_flag initialised;
  std::call_once(initialised, nvtxInitialize, nullptr);
  nvtxRangePushA(name);
}

NamedRange::~NamedRange() { nvtxRangePop(); }

HostSpan::HostSpan(const char* name) : range_(name), name_(name) {
  if (host_log.keeps.load(std::memory_order_relaxed)) start_ns_ = now_ns();
}

HostSpan::~HostSpan() {
  if (start_ns_ == 0) return;
  thread_local const auto thread = static_cast<int32_t>(syscall(SYS_gettid));
  const Span span{
      .name = name_, .phase = name_, .start_ns = start_ns_, .end_ns = now_ns(), .thread = thread};
  const std::lock_guard lock(host_log.mutex);
  if (host_log.spans.size() < kMostKept) host_log.spans.push_back(span);
}

void keep_host_spans(bool keep) { host_log.keeps = keep; }

void take_host_spans(int rank, std::vector<Span>& spans) {
  const std::lock_guard lock(host_log.mutex);
  for (const Span& span : host_log.spans) spans.emplace_back(span).rank = rank;
  host_log.spans.clear();
}

}  // namespace plait::trace
