#include "models/layers/token_table.h"

#include <algorithm>
#include <array>

#include "base/format.h"

namespace plait {

TokenTable::TokenTable(ModelBuilder& builder, const WeightRows& rows, const MatrixUse& use)
    : group_(builder.shard().tensor),
      tokens_(rows.shape.rows),
      each_(round_up(ceil_div(tokens_, group_.size), std::max(8, rows.shape.scale_rows()))) {
  if ((group_.size - 1) * each_ >= tokens_)
    throw ConfigError(str("Its {} tokens do not split among {} ranks.", tokens_, group_.size));
  const int first = group_.rank * each_;
  matrix_ = builder.matrix(std::array{rows.slice(first, std::min(each_, tokens_ - first))}, use);
}

void TokenTable::embed(Backend& backend, const Batch& batch, Tensor out) const {
  if (group_.size == 1) return backend.embed({&batch, &matrix_, out});
  auto scope = backend.scratch().scope();
  const Tensor part = scope.take(out.rows, out.cols, out.dtype);
  backend.embed({&batch, &matrix_, part, group_.rank * each_});
  backend.all_reduce({group_, part, out});
}

Projection TokenTable::projection(Scratch::Scope& scope, Tensor out) const {
  if (group_.size > 1)
    out = scope.take(out.rows, each_, DType::kF32).col_range(0, matrix_.shape.rows);
  return {.weight = &matrix_, .out = out};
}

void TokenTable::gather(Backend& backend, const Projection& own, Tensor out, Logits wanted) const {
  if (group_.size == 1) return;
  if (wanted == Logits::kAll) {
    return backend.all_gather(
        {group_, Tensor::dense(own.out.data, DType::kF32, out.rows, each_), out});
  }
  auto scope = backend.scratch().scope();
  const Tensor list = scope.take(out.rows, best_list_words(each_), DType::kI32);
  const Tensor lists = scope.take(out.rows, group_.size * list.cols, DType::kI32);
  backend.list_best({own.out, group_.rank * each_, list});
  backend.all_gather({group_, list, lists});
  backend.spread_best({lists, out});
}

void TokenTable::logits(Backend& backend, Tensor x, Tensor out, Logits wanted) const {
  auto scope = backend.scratch().scope();
  const Projection own = projection(scope, out);
  backend.linear({.x = x, .projection = own});
  gather(backend, own, out, wanted);
}

}  // namespace plait
