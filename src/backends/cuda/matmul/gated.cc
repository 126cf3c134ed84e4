#include "backends/cuda/matmul/gated.h"

#include <array>

#include "backends/cuda/matmul/prepare.h"

namespace plait::cuda {

Activations multiply_gated(Queue& queue, Scratch::Scope& scope, Product product,
                           const Matrix& down) {
  const int width = down.shape.cols;
  // Both paths take this and the quantised rows, so scratch does not shrink when more rows choose
  // another.
  const Tensor inner = scope.take(product.rows, width);
  product.out = Output::of(inner);
  const TileShape tile = choose_tile(queue, product);
  if (Coding::of(down.shape) == Coding{.type = Operand::kFP8} && tile.quantizes()) {
    // The down product has the same tiles, and can then copy their rows in place of gathering them.
    // INT8 still needs each row's number, to find its scale.
    const bool tiled = product.expert_count > 1 && product.weight.input.type != Operand::kInt8;
    product.quantized = take_quantized_rows(
        scope, tiled ? row_tiles(product, tile) * tile.rows : product.rows, width);
    product.quantized.tiled = tiled;
    multiply(queue, product, tile);
    return product.quantized;
  }
  multiply(queue, product, tile);
  return prepare(queue, scope, Rows::of(inner), std::array{&down}, {}, product.expert_count == 0)
      .for_weight(down);
}

}  // namespace plait::cuda
