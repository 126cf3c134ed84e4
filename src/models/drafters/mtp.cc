// Qwen's multi-token prediction head: y = norm(Layer(fc · pair)), for a pair of a token and the
// target's last hidden state. Each further draft takes y in place of that state.
#include "models/drafters/attention.h"
#include "models/drafters/draft_pass.h"
#include "models/drafters/drafters.h"
#include "models/drafters/pairing.h"

namespace plait {
namespace {

std::unique_ptr<Layer> load_feed_forward(ModelBuilder& builder) {
  const Norm norm = builder.norm("mtp.layers.0.post_attention_layernorm", builder.config().hidden);
  return (builder.config().routing.experts > 0 ? make_moe : make_mlp)(builder, "mtp.layers.0.mlp",
                                                                      norm);
}

class Mtp : public Drafter {
 public:
  Mtp(const DrafterParts& parts, ModelBuilder& builder, int hidden)
      : target_(parts.target),
        pairing_(builder, parts.choice.drafts, target_.embedding(),
                 builder.norm("mtp.pre_fc_norm_embedding", hidden),
                 builder.norm("mtp.pre_fc_norm_hidden", hidden)),
        fc_(builder.matrix(
            std::array{builder.linear("mtp.fc", hidden, 2 * hidden, Precision::kAsStored)})),
        input_norm_(builder.norm("mtp.layers.0.input_layernorm", hidden)),
        attention_(builder, "mtp.layers.0.self_attn", hidden, builder.rope(), Pairing::kMask),
        feed_forward_(load_feed_forward(builder)),
        norm_(builder.norm("mtp.norm", hidden)),
        head_(target_.draft_head(parts.beside)) {}

  void draft(const Pass& step) const override {
    Backend& backend = step.backend;
    auto held = backend.scratch().scope();
    const Tensor y = held.take(step.batch.shape.generating_seqs, pairing_.width());
    for (int offset = 0; offset < step.batch.shape.depth; ++offset) {
      DraftPass pass(step, {.offset = offset});
      const Tensor logits = pass.take(head_.tokens(), DType::kF32);
      auto scope = backend.scratch().scope();
      if (offset == 0) pairing_.shift(pass, {}, y);
      const Tensor x = input(pass, scope, y);
      attention_.output().add(backend, attention_.attend(pass, scope, x, input_norm_), x);
      feed_forward_->forward(pass, x);
      backend.rms_norm({x, norm_, y});
      head_.logits(backend, y, logits, Logits::kBest);
      pass.draw(logits);
    }
  }

  void observe(const Pass& pass, Tensor x, Tensor /*taps*/) const override {
    auto scope = pass.backend.scratch().scope();
    const Tensor hidden = scope.take(x.rows, x.cols);
    const Tensor before = scope.take(x.rows, x.cols);
    target_.hidden_states(pass.backend, x, hidden);
    pairing_.shift(pass, hidden, before);
    attention_.store(pass, input(pass, scope, before), input_norm_);
  }

 private:
  Tensor input(const Pass& pass, Scratch::Scope& scope, Tensor before) const {
    const Tensor x = scope.take(before.rows, before.cols);
    pass.backend.linear(
        {.x = pairing_.pair(pass, scope, before), .projection = {.weight = &fc_, .out = x}});
    return x;
  }

  const Decoder& target_;
  Pairing pairing_;
  Matrix fc_;
  Norm input_norm_;
  DraftAttention attention_;
  std::unique_ptr<Layer> feed_forward_;
  Norm norm_;
  TokenTable head_;
};

}  // namespace

std::unique_ptr<Drafter> make_mtp(const DrafterParts& parts) {
  return std::make_unique<Mtp>(parts, parts.own, parts.own.config().hidden);
}

}  // namespace plait
