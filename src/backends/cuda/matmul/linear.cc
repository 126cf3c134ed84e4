// The ops of ops/linear.h: the narrow kernel where it suits, and otherwise tiled products.
#include <array>
#include <vector>

#include "backends/cuda/kernels.h"
#include "backends/cuda/matmul/gated.h"
#include "backends/cuda/matmul/narrow.h"
#include "backends/cuda/matmul/prepare.h"

namespace plait::cuda {
namespace {

// A matrix as large as a head streams fastest in tiles that blocks take as they become free.
bool is_vast(const Queue& queue, const Projection& projection) {
  constexpr size_t kLeastBytes = 256 << 20;
  const PackedMatrix weight = PackedMatrix::of(*projection.weight);
  return queue.hopper() && !weight.expanded &&
         size_t{kBlockBytes} * weight.blocks * weight.rows >= kLeastBytes;
}

// Then tiles suit even a lone row, unless one takes so long that most blocks wait for the last.
bool wants_tiles(const Queue& queue, const Projection& projection) {
  constexpr int kMostBlocks = 32;
  return is_vast(queue, projection) && PackedMatrix::of(*projection.weight).blocks <= kMostBlocks;
}

Product product_of(const Activations& x, const Projection& projection, bool accumulate) {
  return {.weight = PackedMatrix::of(*projection.weight),
          .x = x,
          .rows = projection.out.rows,
          .out = Output::of(projection.out, projection.bias, accumulate)};
}

// Each product holds the next kernel back until the rows are final, if that will read them too. The
// two then run side by side. True if the last one did so for a `follower`.
bool multiply_tiled(Queue& queue, const Rows& rows, std::span<const Projection> projections,
                    bool accumulate, bool follower) {
  std::vector<const Matrix*> weights;
  for (const Projection& projection : projections) weights.push_back(projection.weight);
  auto scope = queue.scratch().scope();
  const bool shares_out = projections.size() == 1 && is_vast(queue, projections.front());
  const std::span counter(scope.take_array<int32_t>(1), shares_out ? 1 : 0);
  const Prepared x = prepare(queue, scope, rows, weights, counter, true);
  bool settled = false;
  for (const Projection& projection : projections) {
    Product product = product_of(x.for_weight(*projection.weight), projection, accumulate);
    product.holds_next = follower || &projection != &projections.back();
    product.settled = settled;
    product.counter = shares_out ? counter.data() : nullptr;
    multiply(queue, product, choose_tile(queue, product));
    settled = product.holds_next && queue.hopper() && !product.weight.expanded;
  }
  return settled;
}

void project(Queue& queue, const Rows& rows, std::span<const Projection> projections,
             bool accumulate) {
  if (wants_tiles(queue, projections.front())) {
    multiply_tiled(queue, rows, projections, accumulate, false);
    return;
  }
  if (multiply_narrow(queue, rows, projections, {.accumulate = accumulate})) return;
  // A small matrix beside a large one may still suit the narrow kernel. It runs beside the rows'
  // preparation, or better, beside a slim product.
  Rows input = rows;
  std::vector<Projection> tiled;
  const Projection* beside = nullptr;
  for (const Projection& projection : projections) {
    if (beside == nullptr && rows.count <= kSlimRows && suits_narrow(queue, rows, projection)) {
      beside = &projection;
    } else if (multiply_narrow(queue, rows, {&projection, 1},
                               {.accumulate = accumulate, .holds_next = true})) {
      input.settled = true;
    } else {
      tiled.push_back(projection);
    }
  }
  input.settled = multiply_tiled(queue, input, tiled, accumulate, beside != nullptr);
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
  const Product product = product_of(multiply_gated(queue, scope, gate_up, *args.down), down, true);
  multiply(queue, product, choose_tile(queue, product));
}

}  // namespace plait::cuda
