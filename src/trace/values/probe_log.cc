#include "trace/values/probe_log.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace plait::trace {
namespace {

constexpr size_t kLeastBufferBytes = size_t{4} << 20;
constexpr size_t kLeastPageBytes = size_t{64} << 10;
constexpr size_t kAlignmentBytes = 16;

}  // namespace

class ProbeLog::ProbedGraph final : public Graph {
 public:
  ProbedGraph(ProbeLog& log, std::unique_ptr<Graph> inner, Filling filling)
      : log_(log), inner_(std::move(inner)), filling_(std::move(filling)) {}

  void replay() override {
    log_.flush();
    inner_->replay();
    if (log_.pages_ != nullptr) log_.send(filling_);
  }

 private:
  ProbeLog& log_;
  std::unique_ptr<Graph> inner_;
  Filling filling_;
};

void ProbeLog::direct(std::vector<ProbePage>* pages) {
  if (pages == pages_) return;
  flush();
  pages_ = pages;
}

void* ProbeLog::add(Probe probe, size_t bytes) {
  bytes = round_up(bytes, kAlignmentBytes);
  if (!capturing_ && filling_.bytes + bytes > capacity_) {
    flush();
    grow(bytes);
  }
  probe.shape.data = nullptr;
  probe.offset = std::exchange(filling_.bytes, filling_.bytes + bytes);
  filling_.probes.push_back(probe);
  if (filling_.bytes > capacity_) return nullptr;
  return static_cast<std::byte*>(filling_.buffer.get()) + probe.offset;
}

// Graphs and pages keep the buffer that they use.
void ProbeLog::grow(size_t bytes) {
  if (bytes <= capacity_) return;
  bytes = std::bit_ceil(std::max(bytes, kLeastBufferBytes));
  filling_.buffer = inner_.allocate(bytes);
  capacity_ = bytes;
}

void ProbeLog::flush() { send(std::exchange(filling_, {filling_.buffer})); }

void ProbeLog::send(Filling filling) {
  if (filling.probes.empty()) return;
  const size_t bytes = std::bit_ceil(std::max(filling.bytes, kLeastPageBytes));
  const auto spare = spare_.extract(bytes);
  const Buffer memory = spare.empty() ? inner_.allocate_pinned(bytes) : spare.mapped();
  inner_.copy(memory.get(), filling.buffer.get(), filling.bytes);
  pages_->push_back({memory, bytes, std::move(filling.probes), filling.buffer});
}

void ProbeLog::recycle(std::vector<ProbePage>& pages) {
  for (ProbePage& page : pages) spare_.emplace(page.bytes, std::move(page.memory));
  pages.clear();
}

// Nothing can be allocated during a capture, so one that outgrows the buffer is done again.
std::unique_ptr<Graph> ProbeLog::capture(const std::function<void()>& work) {
  flush();
  for (size_t needed = 1;;) {
    grow(needed);
    capturing_ = true;
    std::unique_ptr<Graph> graph = inner_.capture(work);
    capturing_ = false;
    Filling filled = std::exchange(filling_, {filling_.buffer});
    if (!graph) return nullptr;
    if (filled.bytes <= capacity_)
      return std::make_unique<ProbedGraph>(*this, std::move(graph), std::move(filled));
    needed = filled.bytes;
  }
}

}  // namespace plait::trace
