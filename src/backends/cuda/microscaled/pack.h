// weights/pack.h for the layout of microscaled/packed.h.
#pragma once

#include "backends/cuda/microscaled/packed.h"
#include "backends/cuda/weights/pack.h"

namespace plait::cuda::mx {

// The rows are those of the plane's own array.
void pack_rows(Queue& queue, const Matrix& to, Plane plane, const RowRange& rows, const void* from);
void pack_dummy_rows(Queue& queue, const Matrix& to, Plane plane, const DummyWeights& dummy);

}  // namespace plait::cuda::mx
