#include "backends/xpu/sycl/queue.h"

#include <utility>

namespace plait::xpu {
namespace {

// Command graphs, and the host's work between them.
class Recording final : public Graph {
 public:
  explicit Recording(std::vector<std::function<void()>> steps) : steps_(std::move(steps)) {}

  void replay() override {
    for (const std::function<void()>& step : steps_) step();
  }

 private:
  std::vector<std::function<void()>> steps_;
};

sycl::queue make_queue(const sycl::device& device) {
  namespace property = sycl::property::queue;
  const auto rethrow = [](const sycl::exception_list& errors) {
    for (const std::exception_ptr& error : errors) std::rethrow_exception(error);
  };
  // A context of its own, so that no other card has to map this one's memory.
  const sycl::context context(device);
  // Without tags, the only way to time some commands is to time all.
  if (device.has(sycl::aspect::ext_oneapi_queue_profiling_tag))
    return {context, device, rethrow, property::in_order()};
  return {context, device, rethrow, {property::in_order(), property::enable_profiling()}};
}

}  // namespace

Queue::Queue(const sycl::device& device, Card card)
    : card_(std::move(card)), queue_(checked([&] { return make_queue(device); })) {}

void Queue::wait() {
  checked([&] { queue_.wait_and_throw(); });
}

void Queue::begin_segment() {
  checked(
      [&] { segment_.emplace(queue_.get_context(), queue_.get_device()).begin_recording(queue_); });
}

void Queue::end_segment() {
  checked([&] {
    auto segment = *std::exchange(segment_, std::nullopt);
    segment.end_recording();
    if (segment.get_nodes().empty()) return;
    recorded_.emplace_back([this, graph = segment.finalize()]() mutable {
      checked([&] { oneapi::execute_graph(queue_, graph); });
    });
  });
}

std::unique_ptr<Graph> Queue::capture(const std::function<void()>& work) {
  if (!card_.graphs) return nullptr;
  recorded_.clear();
  begin_segment();
  try {
    work();
  } catch (...) {
    if (segment_) std::exchange(segment_, std::nullopt)->end_recording();
    throw;
  }
  end_segment();
  return std::make_unique<Recording>(std::move(recorded_));
}

// SYCL's host tasks would do this too, but they go through a thread pool and the scheduler.
void Queue::interject(std::function<void()> work) {
  if (!segment_) return work();
  end_segment();
  recorded_.push_back(std::move(work));
  begin_segment();
}

}  // namespace plait::xpu
