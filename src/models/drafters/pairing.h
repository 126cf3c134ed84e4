// The input of MTP and EAGLE-3: a token, beside a vector of the position before it.
//
// Their training puts that pair at the earlier position. Here it stands at the token's, so that a
// page depends only on the tokens up to its end. Rotation is relative, and position 0, which then
// has no pair, is masked.
#pragma once

#include "models/layers/token_table.h"

namespace plait {

class Pairing {
 public:
  static constexpr AttentionMask kMask{.first = 1};

  Pairing(ModelBuilder& builder, int drafts, TokenTable embedding, Norm token_norm,
          Norm vector_norm)
      : embedding_(std::move(embedding)),
        token_norm_(token_norm),
        vector_norm_(vector_norm),
        recent_(RecentRows::for_drafts(builder.config().hidden, drafts)),
        state_(builder.declare(recent_.state())) {}

  int width() const { return recent_.width; }

  // Gives each row the vector before its own, and keeps `vectors`, if there are any, for later.
  void shift(const Pass& pass, Tensor vectors, Tensor out) const {
    pass.backend.shift_rows({&pass.batch, recent_, pass.state.paged(state_), vectors, out});
  }

  // [norm(embedding); norm(before)]
  Tensor pair(const Pass& pass, Scratch::Scope& scope, Tensor before) const {
    const Tensor embedded = scope.take(before.rows, width());
    const Tensor out = scope.take(before.rows, 2 * width());
    embedding_.embed(pass.backend, pass.batch, embedded);
    pass.backend.rms_norm({embedded, token_norm_, out.col_range(0, width())});
    pass.backend.rms_norm({before, vector_norm_, out.col_range(width(), width())});
    return out;
  }

 private:
  TokenTable embedding_;
  Norm token_norm_;
  Norm vector_norm_;
  RecentRows recent_;
  StateId state_;
};

}  // namespace plait
