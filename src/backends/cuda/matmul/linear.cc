// The ops of ops/linear.h: the narrow kernel where it suits, and otherwise tiled products.
#include <array>
#include <vector>

#include "backends/cuda/kernels.h"
#include "backends/cuda/matmul/gated.h"
#include "backends/cuda/matmul/narrow.h"
#include "backends/cuda/matmul/prepare.h"

namespace plait::cuda {
namespace {

// True if it holds the next kernel back, as it was asked to and not every kernel can.
bool multiply_tiled(Queue& queue, const Activations& x, const Projection& projection,
                    bool accumulate, bool holds_next = false) {
  const Product product{.weight = PackedMatrix::of(*projection.weight),
                        .x = x,
                        .rows = projection.out.rows,
                        .out = Output::of(projection.out, projection.bias, accumulate),
                        .holds_next = holds_next};
  const TileShape tile = choose_tile(queue, product);
  multiply(queue, product, tile);
  return holds_next && tile.slim() && !product.weight.expanded;
}

void project(Queue& queue, const Rows& rows, std::span<const Projection> projections,
             bool accumulate) {
  if (multiply_narrow(queue, rows, projections, {.accumulate = accumulate})) return;
  // A small matrix beside a large one may still suit the narrow kernel. It runs beside the rows'
  // preparation, or better, beside a slim product.
  Rows input = rows;
  std::vector<Projection> tiled;
  std::vector<const Matrix*> weights;
  const Projection* beside = nullptr;
  for (const Projection& projection : projections) {
    if (beside == nullptr && rows.count <= kSlimRows && suits_narrow(queue, rows, projection)) {
      beside = &projection;
    } else if (multiply_narrow(queue, rows, {&projection, 1},
                               {.accumulate = accumulate, .holds_next = true})) {
      input.settled = true;
    } else {
      tiled.push_back(projection);
      weights.push_back(projection.weight);
    }
  }
  auto scope = queue.scratch().scope();
  const Prepared x = prepare(queue, scope, input, weights, {}, true);
  input.settled = false;
  for (const Projection& projection : tiled) {
    input.settled = multiply_tiled(queue, x.for_weight(*projection.weight), projection, accumulate,
                                   beside != nullptr);
  }
  if (beside != nullptr)
    PLAIT_CHECK(multiply_narrow(queue, input, {beside, 1}, {.accumulate = accumulate}));
}

}  // namespace

void linear(Queue& queue, const LinearArgs& args) {
  project(queue, Rows::of(args.x), {&args.projection, 1}, args.accumulate);
}

void norm_linear(Queue& queue, const NormLinearArgs& args) {
  queue.lookahead().at_projection(*args.projections.front().weight);
  project(queue, Rows::of(args.x, args.norm), args.projections, false);
}

void mlp(Queue& queue, const MlpArgs& args) {
  const Rows rows = Rows::of(args.x, args.norm);
  const Projection down{.weight = args.down, .out = args.x};
  {
    auto scope = queue.scratch().scope();
    const Projection inner{.weight = args.gate_up,
                           .out = scope.take(rows.count, args.down->shape.cols)};
    if (multiply_narrow(queue, rows, {&inner, 1})) {
      project(queue, Rows::of(inner.out), {&down, 1}, true);
      return;
    }
  }
  auto scope = queue.scratch().scope();
  const Product gate_up{
      .weight = PackedMatrix::of(*args.gate_up),
      .x = prepare(queue, scope, rows, std::array{args.gate_up}).for_weight(*args.gate_up),
      .rows = rows.count};
  multiply_tiled(queue, multiply_gated(queue, scope, gate_up, *args.down), down, true);
}

}  // namespace plait::cuda
