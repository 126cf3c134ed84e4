#include "models/language_model.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "base/format.h"
#include "models/drafters/drafters.h"
#include "models/state_summary.h"

namespace plait {
namespace {

// "24 layers (18 Gated DeltaNet, 6 attention), 752.4M parameters, 1.40 GiB of BF16"
std::string summarize_model(const ModelConfig& config, const WeightTotals& totals) {
  std::string text = str("{} layers", config.layers.size());
  if (const auto count = std::ranges::count_if(config.layers, &LayerKind::gated_delta)) {
    text += str(" ({} Gated DeltaNet, {} attention)", count, std::ssize(config.layers) - count);
  }
  if (config.routing.experts > 0) {
    text += str(", {} of {} experts", config.routing.top_k, config.routing.experts);
  }
  return text + summarize(totals);
}

// A row multiplies each weight of the layers once, and each query twice for every token before it.
int64_t attention_parity(const ModelConfig& config, const WeightTotals& totals) {
  const int64_t layers = std::ranges::count(config.layers, false, &LayerKind::gated_delta);
  const int64_t weights = static_cast<int64_t>(totals.parameters_per_token) -
                          int64_t{config.vocabulary} * config.hidden;
  if (layers == 0) return 0;
  return std::max<int64_t>(
      1, weights / (2 * layers * config.attention.heads * config.attention.head_dim));
}

class LanguageModel : public Model {
 public:
  LanguageModel(ModelBuilder& builder, const DrafterChoice& choice)
      : decoder_(builder, Decoder::Role::kTarget), taps_(choice.config.taps) {
    const ModelConfig& config = builder.config();
    const WeightTotals& totals = builder.totals();
    info_ = {.architecture = std::string(config.family.architecture),
             .summary = summarize_model(config, totals) +
                        summarize_state(config, builder.source(), decoder_.prefix()),
             .layers = static_cast<int>(config.layers.size()),
             .experts = config.routing.experts,
             .hidden = config.hidden,
             .vocabulary = config.vocabulary,
             .max_positions = config.rope.max_positions,
             .weight_bytes = totals.bytes,
             .weight_bytes_per_token = totals.bytes_per_token,
             .attention_parity_tokens = attention_parity(config, totals),
             .formats = totals.formats,
             .has_head = config.tied_head || !decoder_.prefix().empty(),
             .classifier_tokens = config.classifier_tokens,
             .shard = builder.shard(),
             .carried = {{config.hidden}, {static_cast<int>(taps_.size()) * config.hidden}}};
    builder.source().refuse_unused();
    if (choice.method != DraftMethod::kNone && builder.shard().first_stage()) {
      uint64_t bytes = 0;
      drafter_ = build_drafter(builder, decoder_, choice, bytes);
      add_drafter(choice, bytes, info_);
    }
    builder.complete(info_);
    buffers_ = builder.take_buffers();
    state_layout_.emplace(builder.states());
  }

  const ModelInfo& info() const override { return info_; }
  const StateLayout& state_layout() const override { return *state_layout_; }
  const Drafter* drafter() const override { return drafter_.get(); }

  void forward(Backend& backend, const Batch& batch, Tensor x) const override {
    auto scope = backend.scratch().scope();
    const std::array carried{x, scope.take(x.rows, info_.carried[1].cols)};
    run_stage(backend, batch, carried);
    end_pass(backend, batch, carried);
  }

  void run_stage(Backend& backend, const Batch& batch,
                 std::span<const Tensor> carried) const override {
    decoder_.forward({backend, batch, *state_layout_}, carried[0], {taps_, carried[1]});
  }

  void end_pass(Backend& backend, const Batch& batch,
                std::span<const Tensor> carried) const override {
    if (!drafter_) return;
    backend.begin_part({StepPart::kDrafter, &batch});
    drafter_->observe({backend, batch, *state_layout_}, carried[0], carried[1]);
  }

  void logits(Backend& backend, Tensor x, Tensor out) const override {
    decoder_.logits(backend, x, out, Logits::kAll);
  }

  void best_logits(Backend& backend, Tensor x, Tensor out) const override {
    decoder_.logits(backend, x, out, Logits::kBest);
  }

  void hidden_states(Backend& backend, Tensor x, Tensor out) const override {
    decoder_.hidden_states(backend, x, out);
  }

 private:
  Decoder decoder_;
  std::vector<int> taps_;
  std::unique_ptr<Drafter> drafter_;
  ModelInfo info_;
  std::optional<StateLayout> state_layout_;
  std::vector<Buffer> buffers_;
};

}  // namespace

std::unique_ptr<Model> build_model(ModelBuilder& builder, const DrafterChoice& drafter) {
  return std::make_unique<LanguageModel>(builder, drafter);
}

}  // namespace plait
