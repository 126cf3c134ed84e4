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
    product.quantized = take_quantized_rows(scope, product.rows, width);
    multiply(queue, product, tile);
    return product.quantized;
  }
  multiply(queue, product, tile);
  return prepare(queue, scope, Rows::of(inner), std::array{&down}, {}, product.expert_count == 0)
      .for_weight(down);
}

}  // namespace plait::cuda
