// The residual streams of a pass. A sublayer's result is added only when the next one reads, so
// that both take one sweep over them.
#pragma once

#include <array>

#include "models/deepseek/parts.h"

namespace plait::deepseek {

// How a sublayer reads the streams, and how its result goes back.
struct Connection {
  Norm norm;
  StreamMixer mixer;

  // `sublayer` is "attn" or "ffn".
  static Connection load(const Parts& parts, const std::string& layer, const char* sublayer);
};

class Streams {
 public:
  // All start as x, which then holds each sublayer's result in turn.
  Streams(Backend& backend, Scratch::Scope& scope, Tensor x, bool rounds);
  // What they keep of each row lies in `kept`. If they `resume`, another stage has left it there.
  Streams(Backend& backend, Scratch::Scope& scope, Tensor x, bool rounds,
          std::span<const Tensor> kept, bool resume);

  // The input of the next sublayer, which must leave its result in result(). `mean` takes the
  // streams' mean, if it is not empty.
  Input enter(const Connection& connection, Tensor mean = {});
  Tensor result() const { return result_; }
  // What `enter` would give a BF16 matrix.
  Tensor peek(const Connection& connection);
  // The streams themselves, with all results added.
  Tensor settle();
  // Their last mix, which goes to result().
  void leave();

  // All that they keep of each row, with nothing left to add.
  std::array<Tensor, 2> kept() { return {settle(), mix_}; }
  // Goes on as `other`, some of whose rows have been copied to the same tensors here.
  void continue_from(const Streams& other);

 private:
  void mix(MixStreamsArgs args);

  Backend& backend_;
  bool rounds_;
  Tensor streams_;
  Tensor mix_;
  Tensor result_;
  Input input_;
  bool mixed_;  // Whether a sublayer has been entered.
  bool owed_;   // Whether result_ has yet to be added.
};

}  // namespace plait::deepseek
