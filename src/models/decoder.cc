#include "models/decoder.h"

#include <array>
#include <numeric>

#include "base/format.h"
#include "checkpoint/conversion.h"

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

}  // namespace

TokenTable load_draft_head(ModelBuilder& builder, const std::string& module, int rows) {
  const WeightRows head = builder.reader(module, rows, Precision::kAsStored);
  const bool wide = head.shape.format == WeightFormat::kBF16;
  return {builder, wide ? convert(head, WeightFormat::kInt8Row) : head};
}

Decoder::Decoder(ModelBuilder& builder, Role role) : prefix_(tensor_prefix(builder)) {
  if (builder.shard().first_stage()) load_ends(builder, role);
  load_layers(builder);
}

TokenTable Decoder::draft_head(ModelBuilder& builder) const {
  if (head_.format() != WeightFormat::kBF16) return head_;
  return load_draft_head(builder, head_module_, head_.tokens());
}

void Decoder::forward(const Pass& pass, Tensor x, const Taps& taps) const {
  if (layers_.first == 0) embedding_.embed(pass.backend, pass.batch, x);
  for (int layer = layers_.first; layer < layers_.end(); ++layer) {
    const Block& block = blocks_[layer - layers_.first];
    pass.backend.begin_layer(layer);
    block.mixer->forward(pass, x);
    block.feed_forward->forward(pass, x);
    for (int i = 0; i < std::ssize(taps.layers); ++i) {
      if (taps.layers[i] != layer) continue;
      pass.backend.gather_rows({.x = x, .out = taps.out.col_range(i * x.cols, x.cols)});
    }
  }
}

void Decoder::logits(Backend& backend, Tensor x, Tensor out, Logits wanted) const {
  auto scope = backend.scratch().scope();
  const Projection head = head_.projection(scope, out);
  backend.norm_linear({.x = x, .norm = final_norm_, .projections = {&head, 1}});
  head_.gather(backend, head, out, wanted);
}

void Decoder::hidden_states(Backend& backend, Tensor x, Tensor out) const {
  backend.rms_norm({.x = x, .norm = final_norm_, .out = out});
}

void Decoder::load_ends(ModelBuilder& builder, Role role) {
  const ModelConfig& config = builder.config();
  const WeightRows table =
      builder.reader(prefix_ + "embed_tokens", config.vocabulary, Precision::kFull);
  embedding_ = {builder, table, {.share_read = config.tied_head ? 1 : 1.0 / config.vocabulary}};
  const bool tied = config.tied_head || prefix_.empty();
  if (tied) {
    builder.source().allow_copy("lm_head.weight", table.name);
    head_module_ = prefix_ + "embed_tokens";
  }
  if (role == Role::kDrafter) {
    head_ = load_draft_head(builder, head_module_, config.vocabulary);
  } else if (tied) {
    head_ = embedding_;
  } else {
    head_ = {builder, builder.reader(head_module_, config.vocabulary, Precision::kAsStored)};
  }
  // Dummy weights of both signs, or a tied head would only ever repeat its input.
  final_norm_ = builder.norm(prefix_ + "norm", config.hidden, {-2, 2});
}

void Decoder::load_layers(ModelBuilder& builder) {
  const ModelConfig& config = builder.config();
  const Rope rope = builder.rope();
  std::vector<int> starts(config.layers.size() - 1);
  std::iota(starts.begin(), starts.end(), 1);
  layers_ = builder.shard().layers(static_cast<int>(config.layers.size()), starts);
  for (int index = layers_.first; index < layers_.end(); ++index) {
    const LayerKind& kind = config.layers[index];
    const std::string layer = str("{}layers.{}.", prefix_, index);
    Block& block = blocks_.emplace_back();
    const Norm mixer_norm = builder.norm(layer + "input_layernorm", config.hidden);
    block.mixer = kind.gated_delta ? make_gated_delta(builder, layer + "linear_attn", mixer_norm)
                                   : make_attention(builder, layer + "self_attn", mixer_norm, rope);
    const Norm mlp_norm = builder.norm(layer + "post_attention_layernorm", config.hidden);
    block.feed_forward = (kind.experts ? make_moe : make_mlp)(builder, layer + "mlp", mlp_norm);
  }
}

}  // namespace plait
