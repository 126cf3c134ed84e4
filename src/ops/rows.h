// Ops that move whole rows.
#pragma once

#include "base/tensor.h"
#include "ops/batch.h"
#include "ops/weights.h"

namespace plait {

// out[r] = table[batch.rows[r].token − first_token], or zeros if the table has no such row.
struct EmbedArgs {
  const Batch* batch = nullptr;
  const Matrix* table = nullptr;  // kBF16 [vocabulary, width]. A tied head is the same matrix.
  Tensor out;                     // BF16 [rows, width]
  int first_token = 0;
};

// out[i] = x[rows[i]]
struct GatherRowsArgs {
  Tensor x;                       // BF16
  const int32_t* rows = nullptr;  // [out.rows], on the device. Null: each row is its own.
  Tensor out;
};

}  // namespace plait
