// One back end, set up so that a stray read gives NaN and a stray write fails the test.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>

#include "backends/conformance/harness/grid.h"
#include "ops/backend.h"

namespace plait::conformance {

enum class Launch : uint8_t { kDirect, kFromGraph };

// Launches of the same ops, or of one graph, with no wait for the device between them.
struct Repeats {
  int count = 1;
  std::function<void(int)> after_each;
};

// It lasts for one test, and owns the constants and weights that the test loads.
class Rig {
 public:
  explicit Rig(Backend& backend, bool short_fp8_sums = false)
      : backend_(backend), short_fp8_sums_(short_fp8_sums) {}

  Backend& backend() const { return backend_; }
  Device& device() const { return backend_.device(); }
  // See product_tolerance.
  bool short_fp8_sums() const { return short_fp8_sums_; }

  // Poisoned memory, which must not outlive the rig.
  Buffer allocate(size_t bytes);
  // Poisoned memory that lasts as long as the rig.
  template <typename T>
  T* array(size_t count) {
    return static_cast<T*>(kept_.emplace_back(allocate(count * sizeof(T))).get());
  }
  template <typename T>
  const T* constant(const std::vector<T>& values) {
    T* copy = array<T>(values.size() + 1);
    device().copy(copy, values.data(), values.size() * sizeof(T));
    return copy;
  }
  const Matrix* load(const MatrixSource& source);

  void download(void* to, const void* from, size_t bytes) const;
  Grid download(const void* from, DType dtype, int rows, int cols) const;

  // Dry-runs `ops`, then runs them in just the scratch that they asked for, and returns its size.
  size_t run(const std::function<void()>& ops, Launch launch = Launch::kDirect,
             const Repeats& repeats = {});

 private:
  Backend& backend_;
  bool short_fp8_sums_;
  // Freed buffers by size, because a GPU's allocator would take most of the suite's time.
  std::multimap<size_t, Buffer> spare_;
  std::vector<Buffer> kept_;
  std::deque<Matrix> matrices_;
};

enum class Rows : uint8_t { kAligned, kUnaligned };

// A tensor on the device, with poison between its rows and around them.
class DeviceGrid {
 public:
  DeviceGrid(Rig& rig, DType dtype, int rows, int cols, Rows alignment = Rows::kAligned);
  DeviceGrid(Rig& rig, const Grid& values, Rows alignment = Rows::kAligned);

  const Tensor& tensor() const { return tensor_; }
  // Fails the test, naming `what`, if the poison around the values has been written.
  Grid read(const std::string& what) const;

 private:
  size_t stride_bytes() const { return tensor_.stride * size_of(tensor_.dtype); }
  size_t total_bytes() const { return (tensor_.rows + 2) * stride_bytes(); }

  Rig* rig_;
  Tensor tensor_;
  Buffer memory_;
};

}  // namespace plait::conformance
