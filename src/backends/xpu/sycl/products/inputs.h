// The rows that go into products.
#pragma once

#include <vector>

#include "backends/xpu/sycl/products/preparing.h"
#include "backends/xpu/sycl/queue.h"

namespace plait::xpu {

// How many rows a sub-group multiplies at once. It changes no bit.
enum class Height : uint8_t { kLone = 1, kNarrow = 8, kWide = 32 };

// A lone row is prepared by each work-group that multiplies it, in its local memory.
inline constexpr int kMostLoneCols = 4096;

struct Input {
  Preparing source;   // Without outputs.
  Prepared prepared;  // Unless the rows are lone.
};

// Makes of x whatever each matrix needs, and each kind only once. What it gives lasts as long as
// it does, so it must be the newest scope of the scratch whenever it is asked.
class Inputs {
 public:
  Inputs(Queue& queue, const Preparing& source)
      : queue_(queue), scope_(queue.scratch()), source_(source) {}

  Input of(const MatrixShape& shape, Height height) {
    return {source_, height == Height::kLone ? Prepared() : prepared_for(shape)};
  }

 private:
  Prepared prepared_for(const MatrixShape& shape);

  Queue& queue_;
  Scratch::Scope scope_;
  Preparing source_;
  Tensor plain_;  // The rows before any quantisation, once they are there.
  std::vector<std::pair<MatrixShape, Prepared>> quantized_;
};

}  // namespace plait::xpu
