// A work-item as kernels see it, and what it does together with its sub-group and its work-group.
#pragma once

#include <array>
#include <cstdint>
#include <sycl/sycl.hpp>

namespace plait::xpu {

namespace oneapi = sycl::ext::oneapi::experimental;

// The width of every sub-group: that of Xe2's vector and matrix engines.
inline constexpr int kLanes = 16;
inline constexpr int kMostSubGroups = 16;

// Sixteen bytes, moved by one instruction.
template <typename T>
struct alignas(16) Chunk : std::array<T, 16 / sizeof(T)> {};

template <typename T>
using LocalAtomic = sycl::atomic_ref<T, sycl::memory_order::relaxed, sycl::memory_scope::work_group,
                                     sycl::access::address_space::local_space>;

class Thread {
 public:
  explicit Thread(sycl::nd_item<3> item) : item_(item) {}

  // Its work-group's place in the Grid.
  int x() const { return static_cast<int>(item_.get_group(2)); }
  int y() const { return static_cast<int>(item_.get_group(1)); }
  int z() const { return static_cast<int>(item_.get_group(0)); }

  sycl::group<3> group() const { return item_.get_group(); }
  int index() const { return static_cast<int>(item_.get_local_id(2)); }
  int count() const { return static_cast<int>(item_.get_local_range(2)); }
  void barrier() const { sycl::group_barrier(group()); }

  sycl::sub_group lanes() const { return item_.get_sub_group(); }
  int lane() const { return static_cast<int>(lanes().get_local_linear_id()); }
  int sub_group() const { return static_cast<int>(lanes().get_group_linear_id()); }
  int sub_groups() const { return count() / kLanes; }

  // Local memory, with undefined contents. Each place that calls this has its own.
  template <typename T>
  [[gnu::always_inline]] T& local() const {
    return *sycl::ext::oneapi::group_local_memory_for_overwrite<T>(group());
  }

  // One block read by the whole sub-group: element i is from[kLanes · i + lane].
  template <size_t kCount, typename T>
  std::array<T, kCount> read_striped(const T* from) const {
    std::array<T, kCount> values;
    oneapi::group_load(lanes(),
                       oneapi::static_address_cast<sycl::access::address_space::global_space>(from)
                           .get_decorated(),
                       sycl::span<T, kCount>(values.data(), kCount),
                       oneapi::properties{oneapi::data_placement_striped, oneapi::contiguous_memory,
                                          oneapi::full_group, oneapi::alignment<16>});
    return values;
  }

  // SYCL's own reductions promise no order, so sums of floats are written out. Lanes combine at
  // xor 8, 4, 2 and 1, which gives all of them the same bits.
  float sum_lanes(float value) const {
#pragma unroll
    for (int mask = kLanes / 2; mask > 0; mask /= 2)
      value += sycl::permute_group_by_xor(lanes(), value, mask);
    return value;
  }

  // As that, and then the sub-groups in order.
  [[gnu::always_inline]] float sum_group(float value) const {
    auto& sums = local<std::array<float, kMostSubGroups>>();
    value = sum_lanes(value);
    if (lane() == 0) sums[sub_group()] = value;
    barrier();
    float total = 0;
    for (int i = 0; i < sub_groups(); ++i) total += sums[i];
    return total;
  }

  template <typename T>
  T max_lanes(T value) const {
    return sycl::reduce_over_group(lanes(), value, sycl::maximum<T>());
  }
  template <typename T>
  T max_group(T value) const {
    return sycl::reduce_over_group(group(), value, sycl::maximum<T>());
  }

  // Of integers: the sum over the work-items before this one. `total` gains the sum over all.
  template <typename T>
  T scan(T value, T& total) const {
    const T before = total + sycl::exclusive_scan_over_group(group(), value, sycl::plus<T>());
    total = sycl::group_broadcast(group(), before + value, count() - 1);
    return before;
  }

 private:
  sycl::nd_item<3> item_;
};

// The last index below `count` at which `holds`. It must at 0, and never after it has not.
template <typename Predicate>
int last_where(int count, const Predicate& holds) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (holds(middle) ? low : high) = middle;
  }
  return low;
}

}  // namespace plait::xpu
