#include "checkpoint/model_config.h"

#include <algorithm>
#include <filesystem>

#include "base/format.h"

namespace plait {
namespace {

// Far above any real model's, and low enough that a product of two sizes fits an int.
constexpr int kMaxCount = 4096;
constexpr int kMaxWidth = 1 << 22;

// Rows of BF16 activations must start on 16 bytes.
int read_width(const Settings& text, std::string_view key, int max = kMaxWidth,
               std::optional<int> fallback = {}) {
  const int width = text.integer(key, 1, max, fallback);
  if (width == 0 || width % 8 != 0) {
    text.refuse(key, "Plait supports only multiples of 8. Use a checkpoint with such a size.");
  }
  return width;
}

int read_divisor(const Settings& text, std::string_view key, int heads,
                 std::optional<int> fallback) {
  const int divisor = text.integer(key, 1, kMaxCount, fallback);
  if (heads % divisor != 0) {
    text.refuse(key, str("Set it to a divisor of the {} heads that share these.", heads));
  }
  return divisor;
}

Family read_family(const Settings& root) {
  const std::vector<std::string> names = root.texts("architectures");
  std::string supported;
  for (const Family& family : families()) {
    if (!names.empty() && names.front() == family.architecture) return family;
    supported += str("{}{}", supported.empty() ? "" : ", ", family.architecture);
  }
  root.refuse("architectures", str("Use a model of one that Plait supports: {}.", supported));
}

void read_attention(const Settings& text, ModelConfig& config) {
  const Family& family = config.family;
  const int heads = text.integer("num_attention_heads", 1, kMaxCount);
  const int usual_dim =
      family.default_head_dim > 0 ? family.default_head_dim : config.hidden / heads;
  config.attention = {.heads = heads,
                      .kv_heads = read_divisor(text, "num_key_value_heads", heads, heads),
                      .head_dim = read_width(text, "head_dim", kMaxCount, usual_dim),
                      .gated = family.hybrid};
  const bool bias = text.flag("attention_bias", false);
  config.qkv_bias = bias || family.attention_bias == AttentionBias::kInputsOnly;
  config.output_bias = bias && family.attention_bias == AttentionBias::kAsConfigured;
  config.rope = read_rope_config(text, config.attention.head_dim, family.hybrid);

  text.expect("attn_output_gate", {family.hybrid ? "true" : "false"});
  text.expect("rope_interleaved", {"false"});
}

void refuse_attention_masks(const Settings& text) {
  text.expect("is_causal", {"true"});
  text.expect("use_sliding_window", {"false"});
  text.ignore({"sliding_window", "max_window_layers"});  // Both wait on use_sliding_window.
  text.expect("dual_chunk_attention_config", {"null"});
}

GatedDeltaShape read_gated_delta(const Settings& text) {
  static_assert(kConvTaps == 4);
  text.expect("linear_conv_kernel_dim", {"4"});
  text.expect("output_gate_type", {R"("swish")", R"("silu")"});
  text.expect("mamba_ssm_dtype", {R"("float32")"});
  const int value_heads = text.integer("linear_num_value_heads", 1, kMaxCount);
  return {.key_heads = read_divisor(text, "linear_num_key_heads", value_heads, {}),
          .value_heads = value_heads,
          .key_dim = read_width(text, "linear_key_head_dim", kMaxCount),
          .value_dim = read_width(text, "linear_value_head_dim", kMaxCount)};
}

void choose_mixers(const Settings& text, ModelConfig& config) {
  const bool hybrid = config.family.hybrid;
  const int interval = hybrid ? text.integer("full_attention_interval", 1, kMaxCount, 4) : 1;
  const std::vector<std::string> types = text.texts("layer_types");
  if (text.has("layer_types") && types.size() != config.layers.size()) {
    text.refuse("layer_types",
                str("It has {} entries, but num_hidden_layers is {}. Make them agree.",
                    types.size(), config.layers.size()));
  }
  for (size_t i = 0; i < config.layers.size(); ++i) {
    if (types.empty()) {
      config.layers[i].gated_delta = (i + 1) % interval != 0;
    } else if (hybrid && types[i] == "linear_attention") {
      config.layers[i].gated_delta = true;
    } else if (types[i] != "full_attention") {
      text.refuse("layer_types",
                  str("Layer {} is {}, which Plait does not support in {}. Use another checkpoint.",
                      i, types[i], config.family.architecture));
    }
  }
}

void read_experts(const Settings& text, ModelConfig& config) {
  const bool shared = config.family.feed_forward == FeedForward::kExpertsAndShared;
  // transformers 5 saves Qwen3-MoE's count under a name of its own.
  const char* const count_key = text.has("num_local_experts") ? "num_local_experts" : "num_experts";
  const int experts = text.integer(count_key, 1, kMaxCount);
  config.routing = {.experts = experts,
                    .top_k = text.integer("num_experts_per_tok", 1, experts),
                    .renormalize = text.flag("norm_topk_prob", config.family.hybrid),
                    .shared = shared};
  config.expert_width = read_width(text, "moe_intermediate_size");
  if (shared) config.shared_expert_width = read_width(text, "shared_expert_intermediate_size");

  const int step = text.integer("decoder_sparse_step", 1, kMaxCount, 1);
  const std::vector<int> dense = text.naturals("mlp_only_layers");
  for (int i = 0; i < std::ssize(config.layers); ++i) {
    config.layers[i].experts = (i + 1) % step == 0 && std::ranges::count(dense, i) == 0;
  }
}

void read_feed_forward(const Settings& text, ModelConfig& config) {
  text.expect("hidden_act", {R"("silu")", R"("swish")"});
  text.expect("mlp_bias", {"false"});
  if (config.family.feed_forward != FeedForward::kDense) read_experts(text, config);
  text.ignore({"intermediate_size", "mlp_only_layers"});
  if (!std::ranges::all_of(config.layers, &LayerKind::experts)) {
    config.mlp_width = read_width(text, "intermediate_size");
  }
}

// vLLM's way of serving Qwen3-Reranker, whose weights are those of a language model.
void read_classifier(const Settings& root, ModelConfig& config) {
  root.expect("is_original_qwen3_reranker", {"true"});
  config.classifier_tokens = root.texts("classifier_from_token");
  if (config.classifier_tokens.size() != 2) {
    root.refuse(
        "classifier_from_token",
        R"(Plait scores with a language model's own head. Set it to ["no", "yes"] with --hf-overrides.)");
  }
}

// Older ModelOpt releases have only a file of their own.
Settings find_declaration(const Settings& root, const std::string& path) {
  const auto beside = std::filesystem::path(path).replace_filename("hf_quant_config.json");
  if (std::error_code unreadable;
      root.has("quantization_config") || !std::filesystem::exists(beside, unreadable)) {
    return root.child("quantization_config");
  }
  return Settings::read(beside).child("quantization");
}

void read_common_sizes(const Settings& text, ModelConfig& config) {
  config.layers.resize(text.integer("num_hidden_layers", 1, kMaxCount));
  config.hidden = read_width(text, "hidden_size");
  config.vocabulary = text.integer("vocab_size", 1, kMaxWidth);
  config.norm_epsilon = static_cast<float>(text.number("rms_norm_eps", 1e-30, 1, 1e-6));
}

void read_decoder(const Settings& root, const Settings& text, ModelConfig& config) {
  read_layer_sizes(text, config);
  config.tied_head = root.flag("tie_word_embeddings", text.flag("tie_word_embeddings", false));
  choose_mixers(text, config);
  refuse_attention_masks(text);
  if (config.family.hybrid) config.gated_delta = read_gated_delta(text);
  if (config.family.architecture.ends_with("Classification")) read_classifier(root, config);
}

}  // namespace

void read_layer_sizes(const Settings& text, ModelConfig& config) {
  read_common_sizes(text, config);
  read_attention(text, config);
  read_feed_forward(text, config);
}

void note_foreign_keys(const Settings& settings, ModelConfig& config) {
  settings.ignore({"_name_or_path", "model_type", "transformers_version", "transformers.js_config",
                   "is_llama_config", "dtype", "torch_dtype", "use_cache"});
  // For training.
  settings.ignore({"attention_dropout", "initializer_range", "output_router_logits",
                   "pretraining_tp", "router_aux_loss_coef"});
  // The vision tower is skipped, and the tensors say whether there is an MTP head.
  settings.ignore({"vision_config", "language_model_only", "mtp_num_hidden_layers",
                   "mtp_use_dedicated_embeddings"});
  for (const std::string& key : settings.unread_keys()) {
    if (!key.ends_with("_token_id")) config.foreign_keys.push_back(key);
  }
}

ModelConfig read_model_config(const std::string& path, std::string_view overrides) {
  const Settings root = Settings::read(path, overrides);
  ModelConfig config{.family = read_family(root)};
  const Settings text = config.family.multimodal ? root.child("text_config") : root;

  if (config.family.deepseek) {
    read_common_sizes(text, config);
    root.expect("tie_word_embeddings", {"false"});
    config.deepseek =
        read_deepseek_config(text, static_cast<int>(config.layers.size()), config.vocabulary);
    config.quantization = read_microscaled(root);
  } else {
    read_decoder(root, text, config);
    config.quantization = read_quantization(find_declaration(root, path));
  }

  root.refuse_unread_overrides();
  note_foreign_keys(root, config);
  if (config.family.multimodal) note_foreign_keys(text, config);
  return config;
}

}  // namespace plait
