#include "models/decoder.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "base/format.h"
#include "models/layers/layer.h"
#include "models/state_summary.h"

namespace plait {
namespace {

// A text-only save of a multimodal model may keep the longer names. A save without a head has none.
std::string tensor_prefix(ModelBuilder& builder) {
  const std::array<std::string, 3> prefixes{"model.", "model.language_model.", ""};
  for (const std::string& prefix : prefixes) {
    for (const char* table : {"embed_tokens.weight", "embed_tokens.weight_packed"}) {
      if (builder.source().has(prefix + table)) return prefix;
    }
  }
  return prefixes[builder.config().family.multimodal ? 1 : 0];
}

// "24 layers (18 Gated DeltaNet, 6 attention), 752.4M parameters, 1.40 GiB of BF16"
std::string summarize(const ModelConfig& config, const WeightTotals& totals) {
  std::string text = str("{} layers", config.layers.size());
  if (const auto count = std::ranges::count_if(config.layers, &LayerKind::gated_delta)) {
    text += str(" ({} Gated DeltaNet, {} attention)", count, std::ssize(config.layers) - count);
  }
  if (config.routing.experts > 0) {
    text += str(", {} of {} experts", config.routing.top_k, config.routing.experts);
  }
  const auto parameters = static_cast<double>(totals.parameters);
  text += parameters < 1e9 ? str(", {:.1f}M parameters", parameters / 1e6)
                           : str(", {:.1f}B parameters", parameters / 1e9);
  const char* separator = ", ";
  for (const auto& [format, bytes] : totals.matrix_bytes) {
    text +=
        str("{}{} of {}", std::exchange(separator, " and "), format_bytes(bytes), name_of(format));
  }
  return text;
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

class Decoder : public Model {
 public:
  explicit Decoder(ModelBuilder& builder) {
    const ModelConfig& config = builder.config();
    const std::string prefix = tensor_prefix(builder);
    load_ends(builder, prefix);
    load_layers(builder, prefix);
    builder.source().refuse_unused();

    buffers_ = builder.take_buffers();
    state_layout_.emplace(builder.states());
    info_ = {.architecture = std::string(config.family.architecture),
             .summary = summarize(config, builder.totals()) +
                        summarize_state(config, builder.source(), prefix),
             .hidden = config.hidden,
             .vocabulary = config.vocabulary,
             .max_positions = config.rope.max_positions,
             .weight_bytes = builder.totals().bytes,
             .weight_bytes_per_token = builder.totals().bytes_per_token,
             .attention_parity_tokens = attention_parity(config, builder.totals()),
             .formats = builder.totals().formats,
             .has_fp8 = builder.totals().matrix_bytes.contains(WeightFormat::kFP8Block) ||
                        builder.totals().matrix_bytes.contains(WeightFormat::kFP8Row),
             .has_head = config.tied_head || !prefix.empty(),
             .classifier_tokens = config.classifier_tokens};
  }

  const ModelInfo& info() const override { return info_; }
  const StateLayout& state_layout() const override { return *state_layout_; }

  void forward(Backend& backend, const Batch& batch, Tensor x) const override {
    backend.embed({.batch = &batch, .table = &embedding_, .out = x});
    const Pass pass{backend, batch, *state_layout_};
    for (const auto& layer : layers_) layer->forward(pass, x);
  }

  void logits(Backend& backend, Tensor x, Tensor out) const override {
    const Projection head{.weight = &head_, .out = out};
    backend.norm_linear({.x = x, .norm = final_norm_, .projections = {&head, 1}});
  }

  void hidden_states(Backend& backend, Tensor x, Tensor out) const override {
    backend.rms_norm({.x = x, .norm = final_norm_, .out = out});
  }

 private:
  void load_ends(ModelBuilder& builder, const std::string& prefix) {
    const ModelConfig& config = builder.config();
    const std::array table{
        builder.reader(prefix + "embed_tokens", config.vocabulary, Precision::kFull)};
    embedding_ =
        builder.matrix(table, {.share_read = config.tied_head ? 1 : 1.0 / config.vocabulary});
    if (config.tied_head || prefix.empty()) {
      builder.source().allow_copy("lm_head.weight", table[0].name);
      head_ = embedding_;
    } else {
      head_ = builder.matrix(
          std::array{builder.reader("lm_head", config.vocabulary, Precision::kAsStored)});
    }
    // Dummy weights of both signs, or a tied head would only ever repeat its input.
    final_norm_ = builder.norm(prefix + "norm", config.hidden, {-2, 2});
  }

  void load_layers(ModelBuilder& builder, const std::string& prefix) {
    const ModelConfig& config = builder.config();
    const Rope rope{.frequencies = builder.floats(config.rope.frequencies),
                    .pairs = static_cast<int>(config.rope.frequencies.size()),
                    .magnitude = config.rope.magnitude};
    for (size_t i = 0; i < config.layers.size(); ++i) {
      const std::string layer = str("{}layers.{}.", prefix, i);
      const Norm mixer_norm = builder.norm(layer + "input_layernorm", config.hidden);
      layers_.push_back(config.layers[i].gated_delta
                            ? make_gated_delta(builder, layer + "linear_attn", mixer_norm)
                            : make_attention(builder, layer + "self_attn", mixer_norm, rope));
      const Norm mlp_norm = builder.norm(layer + "post_attention_layernorm", config.hidden);
      layers_.push_back(config.layers[i].experts ? make_moe(builder, layer + "mlp", mlp_norm)
                                                 : make_mlp(builder, layer + "mlp", mlp_norm));
    }
  }

  ModelInfo info_;
  std::optional<StateLayout> state_layout_;
  std::vector<Buffer> buffers_;
  Matrix embedding_;
  std::vector<std::unique_ptr<Layer>> layers_;
  Norm final_norm_;
  Matrix head_;
};

}  // namespace

std::unique_ptr<Model> build_decoder(ModelBuilder& builder) {
  return std::make_unique<Decoder>(builder);
}

}  // namespace plait
