#include <algorithm>
#include <memory>

#include "backends/cpu/inputs.h"
#include "backends/cpu/matmul.h"
#include "backends/cpu/ops.h"

namespace plait::cpu {
namespace {

Finish finish_of(const Projection& projection, bool accumulate) {
  if (projection.weight->shape.gated) return Finish::kSiLU;
  return accumulate ? Finish::kAccumulate : Finish::kStore;
}

// Neighbouring rows of a vector kernel's tile share cache lines, so one thread writes them all.
int rows_per_task(const Context& context, int rows) {
  if (context.kernels.bf16.step == kTileStep) return context.kernels.tile_rows;
  return std::min(ceil_div(rows, context.pool.threads()), kRowsPerTask);
}

// The first projection that takes its input in the same form as number `i`.
size_t first_alike(std::span<const Projection> projections, size_t i) {
  size_t first = 0;
  while (InputForm(projections[first].weight->shape) != InputForm(projections[i].weight->shape)) {
    ++first;
  }
  return first;
}

}  // namespace

void linear(const Context& context, const LinearArgs& args) {
  const Tensor& x = args.x;
  const MatrixShape& shape = args.projection.weight->shape;
  PLAIT_CHECK(shape.cols == x.cols);
  auto scope = context.scratch.scope();
  const ProductInput input(context, scope, x.rows, shape);
  if (context.scratch.measuring()) return;
  context.for_runs(x.rows, rows_per_task(context, x.rows), [&](int first, int end, int thread) {
    for (int r = first; r < end; ++r) input.set_row(r, x.row<uint16_t>(r), thread);
  });
  Matmul matmul{input.tiles, args.projection, finish_of(args.projection, args.accumulate)};
  multiply(context, {&matmul, 1});
}

void norm_linear(const Context& context, const NormLinearArgs& args) {
  const Tensor& x = args.x;
  const size_t count = args.projections.size();
  const bool measuring = context.scratch.measuring();
  auto scope = context.scratch.scope();
  const PerThread<uint16_t> normed(context, scope, x.cols);
  auto* matmuls = scope.take_array<Matmul>(count);
  auto* inputs = scope.take_array<ProductInput>(count);
  int forms = 0;
  for (size_t i = 0; i < count; ++i) {
    const Projection& projection = args.projections[i];
    PLAIT_CHECK(projection.weight->shape.cols == x.cols);
    const size_t alike = first_alike(args.projections, i);
    if (alike == i) {
      const ProductInput input(context, scope, x.rows, projection.weight->shape);
      if (!measuring) std::construct_at(inputs + forms++, input);
    }
    if (measuring) continue;
    matmuls[i] = {alike == i ? inputs[forms - 1].tiles : matmuls[alike].x, projection,
                  finish_of(projection, false)};
  }
  if (measuring) return;
  context.for_runs(x.rows, rows_per_task(context, x.rows), [&](int first, int end, int thread) {
    for (int r = first; r < end; ++r) {
      context.kernels.rms_norm(x.row<uint16_t>(r), x.cols, args.norm, normed[thread]);
      for (int i = 0; i < forms; ++i) inputs[i].set_row(r, normed[thread], thread);
    }
  });
  multiply(context, {matmuls, count});
}

}  // namespace plait::cpu
