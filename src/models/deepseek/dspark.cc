#include "models/deepseek/dspark.h"

#include "base/format.h"
#include "models/deepseek/block.h"
#include "models/drafters/draft_pass.h"

namespace plait::deepseek {
namespace {

class DSpark : public Drafter {
 public:
  DSpark(const Parts& parts, DSparkConfig config, TokenTable embedding, TokenTable head)
      : config_(std::move(config)),
        precision_(parts.config.precision),
        embedding_(std::move(embedding)),
        head_(std::move(head)) {
    const int hidden = parts.hidden();
    const float* frequencies = parts.builder.floats(parts.config.window_frequencies);
    std::vector<Module> latents;
    for (int stage = 0; stage < config_.stages; ++stage) {
      stages_.emplace_back(parts, str("mtp.{}.", stage), DeepSeekLayer(), Records(), frequencies,
                           config_.counts);
      latents.push_back({str("mtp.{}.attn.wkv", stage), kLatentWidth});
    }
    context_ = parts.microscaled({"mtp.0.main_proj", hidden},
                                 static_cast<int>(config_.taps.size()) * hidden);
    context_norm_ = parts.builder.norm("mtp.0.main_norm", hidden);
    latents_ = parts.microscaled(latents, hidden);

    const std::string last = str("mtp.{}.", config_.stages - 1);
    norm_ = parts.builder.norm(last + "norm", hidden);
    predecessor_ = parts.plain({last + "markov_head.embed", head_.tokens()}, config_.markov_rank);
    successor_ = parts.by_token(last + "markov_head.head", config_.markov_rank);
  }

  void draft(const Pass& step) const override {
    Backend& backend = step.backend;
    DraftPass block(step, {.kind = BeginDraftsArgs::kBlock,
                           .mask_token = config_.noise_token,
                           .block = config_.block});
    const Tensor x = block.take(embedding_.width(), precision_.activations);
    const Tensor normed = block.take(x.cols, x.dtype);
    const Tensor room = block.take(head_.tokens(), DType::kF32);
    auto scope = backend.scratch().scope();
    const Projection head = head_.projection(scope, room);
    embedding_.embed(backend, block.batch(), x);
    run_stages(block, x);
    backend.begin_phase(kEnds);
    backend.mx_norm({x, norm_, normed});
    backend.linear({.x = normed, .projection = head});

    for (int offset = 0; offset < step.batch.shape.depth; ++offset) {
      DraftPass chain(step, {.offset = offset});
      const Tensor before = chain.take(config_.markov_rank, x.dtype);
      const Tensor logits = chain.take(head_.tokens(), DType::kF32);
      auto inner = backend.scratch().scope();
      const Projection sum = successor_.projection(inner, logits);
      backend.embed({&chain.batch(), &predecessor_, before});
      backend.linear({.x = before, .projection = sum});
      backend.add_logits({{head.out.row<float>(offset), DType::kF32, logits.rows, sum.out.cols,
                           head.out.stride * config_.block},
                          sum.out});
      successor_.gather(backend, sum, logits, Logits::kBest);
      chain.draw(logits);
    }
  }

  void observe(const Pass& pass, Tensor x, Tensor taps) const override {
    Backend& backend = pass.backend;
    auto scope = backend.scratch().scope();
    const Tensor mixed = scope.take(x.rows, x.cols, x.dtype);
    const Tensor context = scope.take(x.rows, x.cols, x.dtype);
    const Tensor latents = scope.take(x.rows, latents_.shape.rows, x.dtype);
    backend.begin_phase(kAttention);
    backend.mx_linear({taps, &context_, mixed});
    backend.mx_norm({mixed, context_norm_, context, precision_.rounds_inputs});
    backend.mx_linear({context, &latents_, latents});
    for (int stage = 0; stage < config_.stages; ++stage) {
      stages_[stage].attention.store(pass, latents.col_range(stage * kLatentWidth, kLatentWidth));
    }
  }

 private:
  void run_stages(const Pass& pass, Tensor x) const {
    auto scope = pass.backend.scratch().scope();
    Streams streams(pass.backend, scope, x, precision_.rounds_inputs);
    for (const Block& stage : stages_) {
      stage.forward(pass, streams, streams.enter(stage.to_attention), {}, true);
    }
    streams.leave();
  }

  DSparkConfig config_;
  DeepSeekPrecision precision_;
  TokenTable embedding_;
  TokenTable head_;
  std::vector<Block> stages_;
  Matrix context_;
  Norm context_norm_;
  Matrix latents_;  // Every stage's wkv again, as one matrix.
  Norm norm_;
  Matrix predecessor_;
  TokenTable successor_;
};

}  // namespace

std::unique_ptr<Drafter> make_dspark(const Parts& parts, const DSparkConfig& config,
                                     const TokenTable& embedding, const TokenTable& head) {
  return std::make_unique<DSpark>(parts, config, embedding, head);
}

}  // namespace plait::deepseek
