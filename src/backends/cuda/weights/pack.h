// Kernels that write the layout of packed.h. Rows are counted through all sections.
#pragma once

#include "backends/cuda/queue.h"
#include "backends/cuda/weights/packed.h"

namespace plait::cuda {

struct RowRange {
  int64_t first = 0;
  int64_t count = 0;
  int cols = 0;
};

// From dense rows of `dtype` in pinned memory.
void pack_rows(Queue& queue, const PackedMatrix& to, const RowRange& rows, const void* from,
               DType dtype);

void pack_dummy_rows(Queue& queue, const PackedMatrix& to, const RowRange& rows,
                     const DummyWeights& dummy);

}  // namespace plait::cuda
