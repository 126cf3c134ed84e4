// Products of a few rows on Hopper, where all that counts is to stream the weights.
//
// One kernel normalises and quantises the rows, multiplies and stores. It fetches its first weights
// while the previous kernel still runs, and has the bits of the tiled product (product.h).
#pragma once

#include <span>

#include "backends/cuda/matmul/operands.h"
#include "backends/cuda/queue.h"

namespace plait::cuda {

struct NarrowOptions {
  bool accumulate = false;
  // The next kernel starts only once the rows are final, and so may read them without waiting.
  bool holds_next = false;
  Prefetch prefetch;  // For blocks that have no other work.
};

// Returns false, having queued nothing, when the work does not suit this kernel. So does a dry
// run: the tiled path's scratch covers this one's at any smaller size.
bool multiply_narrow(Queue& queue, const Rows& rows, std::span<const Projection> projections,
                     const NarrowOptions& options = {});

// Whether it would take this projection alone.
bool suits_narrow(Queue& queue, const Rows& rows, const Projection& projection);

}  // namespace plait::cuda
