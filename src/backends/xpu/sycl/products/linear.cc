// Products by one matrix, and the vector units' kernels for all products.
#include "backends/xpu/sycl/kernels.h"
#include "backends/xpu/sycl/products/multiply.h"

namespace plait::xpu {

void multiply(Queue& queue, const Product& product) {
  queue.card().matrix_engines ? multiply_on_matrix_engines(queue, product)
                              : launch_product<VectorUnits>(queue, product);
}

void project(Queue& queue, Inputs& inputs, const Projection& projection, bool accumulate) {
  const MatrixShape& shape = projection.weight->shape;
  const Tiling tiling = Tiling::dense(projection.out.rows, shape.cols);
  multiply(queue, {.shape = shape,
                   .bank = {Panels(*projection.weight), projection.bias},
                   .input = inputs.of(shape, tiling.height),
                   .tiling = tiling,
                   .out = projection.out,
                   .accumulate = accumulate});
}

void linear(Queue& queue, const LinearArgs& args) {
  Inputs inputs(queue, {args.x});
  project(queue, inputs, args.projection, args.accumulate);
}

void norm_linear(Queue& queue, const NormLinearArgs& args) {
  Inputs inputs(queue, {args.x, args.norm});
  for (const Projection& projection : args.projections) project(queue, inputs, projection);
}

}  // namespace plait::xpu
