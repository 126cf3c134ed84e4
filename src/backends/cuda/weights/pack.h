// Kernels that write the layout of packed.h. Rows are counted through all sections.
#pragma once

#include "backends/cuda/queue.h"
#include "backends/cuda/weights/packed.h"

namespace plait::cuda {

// One of a MatrixPart's arrays. Only four-bit formats keep the last two among their elements.
enum class Plane : uint8_t { kElements, kScales, kZeros };

struct RowRange {
  int64_t first = 0;
  int64_t count = 0;
};

// From dense rows of `dtype` in pinned memory.
void pack_rows(Queue& queue, const Matrix& to, Plane plane, const RowRange& rows, const void* from,
               DType dtype);

void pack_dummy_rows(Queue& queue, const Matrix& to, Plane plane, const DummyWeights& dummy);

// Fills in row_offsets, from the elements.
void sum_rows(Queue& queue, const Matrix& matrix);

}  // namespace plait::cuda
