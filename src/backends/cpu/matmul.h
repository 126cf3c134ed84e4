// Blocked matrix products, several at a time so that threads meet once for all of them.
#pragma once

#include <span>

#include "backends/cpu/tiles.h"
#include "ops/linear.h"

namespace plait::cpu {

struct Matmul {
  Tiles x;                // In the form that the weights want.
  Projection projection;  // Its bias is that of all the matrices.
  Finish finish = Finish::kStore;
  int matrix = 0;  // Which of the weights' matrices.

  // How `multiply` split it.
  int rows_per_task = 0;
  int panels_per_task = 0;
  int first_task = 0;
};

void multiply(const Context& context, std::span<Matmul> matmuls);

}  // namespace plait::cpu
