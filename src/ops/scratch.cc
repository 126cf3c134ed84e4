#include "ops/scratch.h"

#include <algorithm>
#include <cstdint>

#include "base/portable.h"

namespace plait {
namespace {

constexpr size_t kAlignmentBytes = 256;
constexpr size_t kRowAlignmentBytes = 16;

}  // namespace

Tensor Scratch::Scope::take(int rows, int cols, DType dtype) {
  const size_t row_bytes = round_up(cols * size_of(dtype), kRowAlignmentBytes);
  return {scratch_.take_bytes(rows * row_bytes), dtype, rows, cols,
          static_cast<int64_t>(row_bytes / size_of(dtype))};
}

void Scratch::start_measuring() {
  PLAIT_CHECK(used_ == 0);
  memory_.reset();
  capacity_ = peak_ = 0;
  measuring_ = true;
}

void Scratch::reserve(Device& device, size_t bytes) {
  PLAIT_CHECK(used_ == 0);
  memory_.reset();
  memory_ = device.allocate(bytes);
  capacity_ = bytes;
  measuring_ = false;
}

void* Scratch::take_bytes(size_t bytes) {
  const size_t offset = used_;
  used_ += round_up(bytes, kAlignmentBytes);
  peak_ = std::max(peak_, used_);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a dry run never follows this address.
  if (measuring_) return reinterpret_cast<void*>(kAlignmentBytes + offset);
  PLAIT_CHECK(used_ <= capacity_, "a step needs more scratch than the dry runs measured");
  return static_cast<std::byte*>(memory_.get()) + offset;
}

}  // namespace plait
