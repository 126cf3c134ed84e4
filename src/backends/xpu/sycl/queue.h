// The in-order queue that all of a back end's work joins, and the ways to launch a kernel on it.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "backends/xpu/module.h"
#include "backends/xpu/sycl/thread.h"
#include "base/format.h"

namespace plait::xpu {

// Calls `work`, with the runtime's exceptions turned into ours.
template <typename Work>
auto checked(const Work& work) {
  try {
    return work();
  } catch (const sycl::exception& error) {
    throw DeviceError(str("The SYCL runtime reports: {}", error.what()));
  }
}

// Work-groups, with x running fastest.
struct Grid {
  int x = 1;
  int y = 1;
  int z = 1;
};

class Queue {
 public:
  Queue(const sycl::device& device, Card card);

  const Card& card() const { return card_; }
  sycl::queue& native() { return queue_; }
  Scratch& scratch() { return scratch_; }

  // Runs `body(Thread)` in work-groups of so many sub-groups. A dry run launches nothing.
  template <typename Body, typename... Properties>
  void launch(Grid grid, int sub_groups, const Body& body, Properties... properties) {
    if (!scratch_.measuring()) launch_always(grid, sub_groups, body, properties...);
  }

  // For the device's own work, which dry runs do not hold up.
  template <typename Body, typename... Properties>
  void launch_always(Grid grid, int sub_groups, const Body& body, Properties... /*properties*/) {
    if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
    const sycl::range<3> local(1, 1, size_t{kLanes} * sub_groups);
    const sycl::nd_range<3> range(local * sycl::range<3>(grid.z, grid.y, grid.x), local);
    checked([&] { oneapi::nd_launch(queue_, range, Kernel<Body, Properties...>{body}); });
  }

  // Runs `body(row, col)` for each pair, with neighbouring columns in neighbouring lanes.
  template <typename Body>
  void for_each(int rows, int cols, const Body& body) {
    const int sub_groups = std::min(ceil_div(cols, kLanes), kSubGroups);
    launch({ceil_div(cols, kLanes * kSubGroups), rows}, sub_groups, [=](Thread thread) {
      const int col = thread.x() * thread.count() + thread.index();
      if (col < cols) body(thread.y(), col);
    });
  }

  // Runs `body(thread, row, col)` in a sub-group for each pair. It must not use barriers.
  template <typename Body>
  void for_each_sub_group(int rows, int cols, const Body& body) {
    launch({ceil_div(cols, kSubGroups), rows}, std::min(cols, kSubGroups), [=](Thread thread) {
      const int col = thread.x() * kSubGroups + thread.sub_group();
      if (col < cols) body(thread, thread.y(), col);
    });
  }

  void wait();
  // See Device::capture and CardBackend::interject.
  std::unique_ptr<Graph> capture(const std::function<void()>& work);
  void interject(std::function<void()> work);

 private:
  static constexpr int kSubGroups = 8;

  template <typename Body, typename... Properties>
  struct Kernel {
    Body body;

    void operator()(sycl::nd_item<3> item) const { body(Thread(item)); }
    auto get(oneapi::properties_tag /*tag*/) const {
      return oneapi::properties{oneapi::sub_group_size<kLanes>, Properties()...};
    }
  };

  void begin_segment();
  void end_segment();

  Card card_;
  sycl::queue queue_;
  Scratch scratch_;
  // During a capture: the command graph that is being recorded, and all that comes before it.
  std::optional<oneapi::command_graph<>> segment_;
  std::vector<std::function<void()>> recorded_;
};

}  // namespace plait::xpu
