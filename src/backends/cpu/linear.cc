#include <array>

#include "backends/cpu/matmul.h"
#include "backends/cpu/ops.h"

namespace plait::cpu {

void linear(const Context& context, const LinearArgs& args) {
  const Tensor& x = args.x;
  const MatrixShape& shape = args.projection.weight->shape;
  PLAIT_CHECK(shape.cols == x.cols);
  auto scope = context.scratch.scope();
  Matmul matmul{.x = Tiles(context.kernels, scope, x.rows, x.cols, shape.format),
                .projection = args.projection,
                .accumulate = args.accumulate};
  if (context.scratch.measuring()) return;
  context.for_runs(x.rows, kMaxTileRows, [&](int first, int end, int /*thread*/) {
    for (int r = first; r < end; ++r) matmul.x.set_row(r, x.row<uint16_t>(r));
  });
  multiply(context, {&matmul, 1});
}

void norm_linear(const Context& context, const NormLinearArgs& args) {
  const Tensor& x = args.x;
  auto scope = context.scratch.scope();
  const PerThread<uint16_t> normed(context, scope, x.cols);
  const std::span matmuls(scope.take_array<Matmul>(args.projections.size()),
                          args.projections.size());
  std::array<Tiles, 2> by_format;  // Empty for a format that no projection has.
  for (size_t i = 0; i < matmuls.size(); ++i) {
    const MatrixShape& shape = args.projections[i].weight->shape;
    PLAIT_CHECK(shape.cols == x.cols);
    Tiles& tiles = by_format.at(static_cast<size_t>(shape.format));
    if (tiles.rows() == 0) tiles = Tiles(context.kernels, scope, x.rows, x.cols, shape.format);
    if (!context.scratch.measuring()) matmuls[i] = {.x = tiles, .projection = args.projections[i]};
  }
  if (context.scratch.measuring()) return;
  context.for_runs(x.rows, kMaxTileRows, [&](int first, int end, int thread) {
    for (int r = first; r < end; ++r) {
      context.kernels.rms_norm(x.row<uint16_t>(r), x.cols, args.norm, normed[thread]);
      for (const Tiles& tiles : by_format) {
        if (tiles.rows() > 0) tiles.set_row(r, normed[thread]);
      }
    }
  });
  multiply(context, matmuls);
}

}  // namespace plait::cpu
