#include "backends/cuda/microscaled/product.h"

#include "backends/cuda/kernels.h"

namespace plait::cuda {
namespace mx {

int choose_tile_rows(const Queue& queue, const Packed& weight, double rows, bool listed) {
  // Experts' shares vary, and a second tile would read the weights again.
  const double wanted = listed ? 1.5 * rows + 2 : rows;
  for (const int tile_rows : {8, 16, 32}) {
    if (wanted <= tile_rows) return tile_rows;
  }
  const int tall_tiles = weight.count * ceil_div(weight.panels, kTallPanels) *
                         ceil_div(static_cast<int>(rows), kTallRows);
  return queue.hopper() && 2 * tall_tiles >= queue.sm_count() ? kTallRows : 64;
}

void multiply(Queue& queue, const Product& product) {
  PLAIT_CHECK(product.x.dtype == DType::kBF16 && product.out.dtype == DType::kBF16);
  PLAIT_CHECK(product.x.rows * product.x.stride / 8 < UINT32_MAX);
  if (!queue.hopper()) return multiply_mma(queue, product);
  (product.tile_rows == kTallRows ? multiply_wgmma : multiply_ring)(queue, product);
}

}  // namespace mx

void mx_linear(Queue& queue, const MxLinearArgs& args) {
  const mx::Packed weight = mx::Packed::of(*args.weight);
  PLAIT_CHECK(args.weight->shape.microscaled && !weight.gated);
  const int rows = args.x.rows;
  const int tile_rows = mx::choose_tile_rows(queue, weight, rows, false);
  mx::multiply(queue, {weight, args.x, args.out, args.rounds, rows, tile_rows,
                       weight.count * ceil_div(rows, tile_rows)});
}

}  // namespace plait::cuda
