// EAGLE-3: one Llama layer over f = fc · (some of the target's layer outputs). Its attention reads
// the pair of a token and f, and adds to f. Each further draft takes the layer's output for f.
#include "base/error.h"
#include "base/format.h"
#include "models/drafters/attention.h"
#include "models/drafters/draft_pass.h"
#include "models/drafters/drafters.h"
#include "models/drafters/pairing.h"

namespace plait {
namespace {

TokenTable choose_embedding(const DrafterParts& parts) {
  const ModelConfig& config = parts.own.config();
  if (!parts.own.source().has("embed_tokens.weight") &&
      config.hidden == parts.target.embedding().width()) {
    return parts.target.embedding();
  }
  return {parts.own, parts.own.reader("embed_tokens", config.vocabulary, Precision::kFull)};
}

// For SpreadLogitsArgs. Null if the head has the target's vocabulary.
const int32_t* load_sources(ModelBuilder& builder, int draft_vocabulary) {
  const int vocabulary = builder.config().vocabulary;
  builder.source().skip("t2d");
  if (draft_vocabulary == vocabulary && !builder.source().has("d2t")) return nullptr;
  const std::vector<int64_t> offsets = builder.source().integers("d2t", draft_vocabulary);
  std::vector<int32_t> sources(vocabulary, -1);
  for (int i = 0; i < draft_vocabulary; ++i) {
    if (offsets[i] < -i || offsets[i] >= vocabulary - i) {
      throw ConfigError(
          str("The drafter's d2t moves its token {} by {}, which leaves the model's vocabulary of "
              "{}. Use a drafter that was trained for this model.",
              i, offsets[i], vocabulary));
    }
    sources[i + offsets[i]] = i;
  }
  return builder.array<int32_t>(sources);
}

class Eagle3 : public Drafter {
 public:
  Eagle3(const DrafterParts& parts, ModelBuilder& builder, const std::string& layer, int hidden)
      : config_(std::get<Eagle3Config>(parts.choice.config.kind)),
        taps_(parts.choice.config.taps),
        vocabulary_(builder.config().vocabulary),
        fc_(builder.matrix(std::array{builder.linear(
            "fc", hidden, static_cast<int>(taps_.size()) * parts.beside.config().hidden,
            Precision::kAsStored)})),
        pairing_(builder, parts.choice.drafts, choose_embedding(parts),
                 builder.norm(layer + "input_layernorm", hidden),
                 builder.norm(layer + "hidden_norm", hidden)),
        attention_(builder, layer + "self_attn", 2 * hidden, builder.rope(), Pairing::kMask),
        mlp_(make_mlp(builder, layer + "mlp",
                      builder.norm(layer + "post_attention_layernorm", hidden))),
        norm_(builder.norm("norm", hidden)),
        head_(load_draft_head(builder, "lm_head", config_.draft_vocabulary)),
        sources_(load_sources(builder, config_.draft_vocabulary)) {
    for (size_t i = 0; config_.fc_norm && i < taps_.size(); ++i) {
      tap_norms_.push_back(builder.norm(str("fc_norm.{}", i), parts.beside.config().hidden));
    }
  }

  void draft(const Pass& step) const override {
    Backend& backend = step.backend;
    const int width = pairing_.width();
    auto held = backend.scratch().scope();
    Tensor f = held.take(step.batch.shape.generating_seqs, width);
    Tensor normed = held.take(f.rows, width);
    for (int offset = 0; offset < step.batch.shape.depth; ++offset) {
      DraftPass pass(step, {.offset = offset});
      auto scope = backend.scratch().scope();
      if (offset == 0) pairing_.shift(pass, {}, f);
      const Tensor pair = pairing_.pair(pass, scope, f);
      if (config_.norm_before_residual) {
        backend.gather_rows({.x = pair.col_range(width, width), .out = f});
      }
      attention_.output().add(backend, attention_.attend(pass, scope, pair, {}), f);
      mlp_->forward(pass, f);
      backend.rms_norm({f, norm_, normed});
      pass.draw(logits(backend, scope, normed));
      if (config_.norm_output) std::swap(f, normed);
    }
  }

  void observe(const Pass& pass, Tensor x, Tensor taps) const override {
    auto scope = pass.backend.scratch().scope();
    const Tensor input = tap_norms_.empty() ? taps : scope.take(taps.rows, taps.cols);
    for (int i = 0; i < std::ssize(tap_norms_); ++i) {
      pass.backend.rms_norm(
          {taps.col_range(i * x.cols, x.cols), tap_norms_[i], input.col_range(i * x.cols, x.cols)});
    }
    const Tensor f = scope.take(x.rows, pairing_.width());
    const Tensor before = scope.take(x.rows, f.cols);
    pass.backend.linear({.x = input, .projection = {.weight = &fc_, .out = f}});
    pairing_.shift(pass, f, before);
    attention_.store(pass, pairing_.pair(pass, scope, before), {});
  }

 private:
  Tensor logits(Backend& backend, Scratch::Scope& scope, Tensor normed) const {
    const Tensor own = scope.take(normed.rows, head_.tokens(), DType::kF32);
    head_.logits(backend, normed, own, Logits::kAll);
    if (sources_ == nullptr) return own;
    const Tensor spread = scope.take(normed.rows, vocabulary_, DType::kF32);
    backend.spread_logits({own, sources_, spread});
    return spread;
  }

  Eagle3Config config_;
  std::vector<int> taps_;
  int vocabulary_;
  std::vector<Norm> tap_norms_;
  Matrix fc_;
  Pairing pairing_;
  DraftAttention attention_;
  std::unique_ptr<Layer> mlp_;
  Norm norm_;
  TokenTable head_;
  const int32_t* sources_;
};

}  // namespace

std::unique_ptr<Drafter> make_eagle3(const DrafterParts& parts) {
  const bool numbered = parts.own.source().has("layers.0.hidden_norm.weight");
  return std::make_unique<Eagle3>(parts, parts.own, numbered ? "layers.0." : "midlayer.",
                                  parts.own.config().hidden);
}

}  // namespace plait
