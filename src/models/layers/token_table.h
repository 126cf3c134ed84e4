// A matrix with a row for each token: an embedding or a head. A rank has a range of the tokens.
#pragma once

#include "models/builder.h"
#include "models/pass.h"

namespace plait {

enum class Logits : uint8_t { kAll, kBest };  // See Model::best_logits.

class TokenTable {
 public:
  TokenTable() = default;
  TokenTable(ModelBuilder& builder, const WeightRows& rows, const MatrixUse& use = {});

  int tokens() const { return tokens_; }
  int width() const { return matrix_.shape.cols; }
  WeightFormat format() const { return matrix_.shape.format; }

  // `out` is dense.
  void embed(Backend& backend, const Batch& batch, Tensor out) const;

  // The product for the rank's own tokens, whose result `gather` then brings to `out`.
  Projection projection(Scratch::Scope& scope, Tensor out) const;
  void gather(Backend& backend, const Projection& own, Tensor out, Logits wanted) const;
  // Both of those, for an x that has been normalised.
  void logits(Backend& backend, Tensor x, Tensor out, Logits wanted) const;

 private:
  Group group_;
  int tokens_ = 0;
  int each_ = 0;  // The tokens of every rank but the last.
  Matrix matrix_;
};

}  // namespace plait
