// DFlash: a few Qwen3 layers fill in a block of masked tokens after the anchor, in one pass. Their
// context is c = norm(fc · (some of the target's layer outputs)), which only gives keys and values.
// DFlash2 wraps each sublayer in convolutions along the block, and chooses the drafts in turn.
#include <algorithm>

#include "base/format.h"
#include "models/drafters/attention.h"
#include "models/drafters/draft_pass.h"
#include "models/drafters/drafters.h"

namespace plait {
namespace {

// x += conv₁(sublayer(conv₀(z))) for z = norm(x), where both take their changing taps from z.
class Convolutions {
 public:
  Convolutions(ModelBuilder& builder, const std::string& module, const DFlashConfig& config)
      : taps_(config.conv_taps),
        group_(config.conv_group),
        base_(builder.floats(module + ".base_kernel", {2, taps_, builder.config().hidden}, {0, 1})),
        projection_(builder.matrix(std::array{
            builder.reader(module + ".kernel_projection",
                           2 * taps_ * builder.config().hidden / group_, Precision::kAsStored)})) {}

  // sublayer(input, out) may overwrite neither x nor its input.
  template <typename Sublayer>
  void wrap(const Pass& pass, Tensor x, Norm norm, const Sublayer& sublayer) const {
    auto scope = pass.backend.scratch().scope();
    const Tensor z = scope.take(x.rows, x.cols);
    const Tensor input = scope.take(x.rows, x.cols);
    const Tensor delta = scope.take(x.rows, projection_.shape.rows);
    const auto convolve = [&](int side, Tensor from, Tensor to) {
      const int half = delta.cols / 2;
      pass.backend.block_conv({&pass.batch, taps_, group_, base_ + side * taps_ * x.cols,
                               delta.col_range(side * half, half), from, to, side == 1});
    };
    pass.backend.rms_norm({x, norm, z});
    pass.backend.linear({.x = z, .projection = {.weight = &projection_, .out = delta}});
    convolve(0, z, input);
    sublayer(input, z);
    convolve(1, z, x);
  }

 private:
  int taps_;
  int group_;
  const float* base_;
  Matrix projection_;
};

class BlockLayer {
 public:
  BlockLayer(ModelBuilder& builder, const DFlashConfig& config, const std::string& layer, Rope rope,
             AttentionMask mask)
      : attention_norm_(builder.norm(layer + "input_layernorm", builder.config().hidden)),
        attention_(builder, layer + "self_attn", builder.config().hidden, rope, mask),
        mlp_norm_(builder.norm(layer + "post_attention_layernorm", builder.config().hidden)),
        mlp_(load_network(builder, layer + "mlp", builder.config().mlp_width)) {
    if (config.conv_taps == 0) return;
    around_attention_.emplace(builder, layer + "attention_conv", config);
    around_mlp_.emplace(builder, layer + "mlp_conv", config);
  }

  void store(const Pass& pass, Tensor context) const { attention_.store(pass, context, {}); }

  void forward(const Pass& pass, Tensor x) const {
    Backend& backend = pass.backend;
    auto scope = backend.scratch().scope();
    if (!around_attention_ || !around_mlp_) {
      attention_.output().add(backend, attention_.attend(pass, scope, x, attention_norm_), x);
      backend.mlp({.x = x, .norm = mlp_norm_, .gate_up = &mlp_.gate_up, .down = &mlp_.down});
      return;
    }
    around_attention_->wrap(pass, x, attention_norm_, [&](Tensor input, Tensor out) {
      attention_.output().write(backend, attention_.attend(pass, scope, input, {}), out);
    });
    around_mlp_->wrap(pass, x, mlp_norm_, [&](Tensor input, Tensor out) {
      const Tensor inner = scope.take(x.rows, mlp_.down.shape.cols);
      backend.linear({.x = input, .projection = {.weight = &mlp_.gate_up, .out = inner}});
      backend.linear({.x = inner, .projection = {.weight = &mlp_.down, .out = out}});
    });
  }

 private:
  Norm attention_norm_;
  DraftAttention attention_;
  Norm mlp_norm_;
  Networks mlp_;
  std::optional<Convolutions> around_attention_;
  std::optional<Convolutions> around_mlp_;
};

const uint16_t* load_codebook(ModelBuilder& builder, const std::string& name, int rank) {
  const std::vector<float> values =
      builder.source().values(str("candidate_selector.{}_codebook", name),
                              {builder.config().vocabulary, rank}, {-0.1F, 0.1F});
  std::vector<uint16_t> rounded(values.size());
  std::ranges::transform(values, rounded.begin(), float_to_bf16);
  return builder.array<uint16_t>(rounded);
}

class DFlash : public Drafter {
 public:
  DFlash(const DrafterParts& parts, ModelBuilder& builder, int hidden)
      : config_(std::get<DFlashConfig>(parts.choice.config.kind)),
        embedding_(parts.target.embedding()),
        fc_(builder.matrix(std::array{
            builder.linear("fc", hidden, static_cast<int>(parts.choice.config.taps.size()) * hidden,
                           Precision::kAsStored)})),
        context_norm_(builder.norm("hidden_norm", hidden)),
        norm_(builder.norm("norm", hidden)),
        head_(parts.target.draft_head(parts.beside)) {
    const Rope rope = builder.rope();
    for (const AttentionMask& mask : config_.masks) {
      layers_.emplace_back(builder, config_, str("layers.{}.", layers_.size()), rope, mask);
    }
    if (const int rank = config_.selector_rank; rank > 0) {
      selector_ = builder.matrix(std::array{
          builder.reader("candidate_selector.hidden_projection", rank, Precision::kAsStored)});
      predecessor_ = load_codebook(builder, "predecessor", rank);
      successor_ = load_codebook(builder, "successor", rank);
    }
  }

  void draft(const Pass& step) const override {
    Backend& backend = step.backend;
    DraftPass pass(step, {.kind = BeginDraftsArgs::kBlock, .mask_token = config_.mask_token});
    const Tensor x = pass.take(embedding_.width());
    embedding_.embed(backend, pass.batch(), x);
    for (const BlockLayer& layer : layers_) layer.forward(pass, x);

    const Tensor logits = pass.take(head_.tokens(), DType::kF32);
    const Tensor context = pass.take(config_.selector_rank);
    auto scope = backend.scratch().scope();
    const std::array<Projection, 2> ends{
        {head_.projection(scope, logits), {.weight = &selector_, .out = context}}};
    backend.norm_linear({x, norm_, std::span(ends).first(context.empty() ? 1 : 2)});
    head_.gather(backend, ends[0], logits, Logits::kBest);
    if (context.empty()) {
      // A row gives its own token, so the one before it draws. A last row's draw is overwritten.
      pass.draw(logits.row_range(1, logits.rows - 1));
    } else {
      backend.select_drafts(
          {&pass.batch(), logits, context, predecessor_, successor_, config_.selector_candidates});
    }
  }

  void observe(const Pass& pass, Tensor x, Tensor taps) const override {
    auto scope = pass.backend.scratch().scope();
    const Tensor mixed = scope.take(x.rows, x.cols);
    const Tensor context = scope.take(x.rows, x.cols);
    pass.backend.linear({.x = taps, .projection = {.weight = &fc_, .out = mixed}});
    pass.backend.rms_norm({mixed, context_norm_, context});
    for (const BlockLayer& layer : layers_) layer.store(pass, context);
  }

 private:
  DFlashConfig config_;
  TokenTable embedding_;
  Matrix fc_;
  Norm context_norm_;
  std::vector<BlockLayer> layers_;
  Norm norm_;
  TokenTable head_;
  Matrix selector_;
  const uint16_t* predecessor_ = nullptr;
  const uint16_t* successor_ = nullptr;
};

}  // namespace

std::unique_ptr<Drafter> make_dflash(const DrafterParts& parts) {
  return std::make_unique<DFlash>(parts, parts.own, parts.own.config().hidden);
}

}  // namespace plait
