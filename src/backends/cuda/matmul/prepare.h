// Turns an op's input rows into the operands of tiled products.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "backends/cuda/matmul/operands.h"
#include "backends/cuda/queue.h"

namespace plait::cuda {

// The same rows for weights of each format. Only those asked for are set.
struct Prepared {
  Activations bf16;
  std::vector<std::pair<Coding, Activations>> quantized;

  const Activations& for_weight(const Matrix& weight) const {
    for (const auto& [coding, rows] : quantized) {
      if (coding == Coding::of(weight.shape)) return rows;
    }
    return bf16;
  }
};

Activations take_quantized_rows(Scratch::Scope& scope, int rows, int width);

// Normalises and quantises `rows` as `weights` need (null ones are skipped), in a kernel for each
// coding. It also sets `cleared` to zero, for a later kernel to count in. `for_slim` swizzles a few
// BF16 rows even if they need no norm.
Prepared prepare(Queue& queue, Scratch::Scope& scope, const Rows& rows,
                 std::span<const Matrix* const> weights, std::span<int32_t> cleared = {},
                 bool for_slim = false);

}  // namespace plait::cuda
