#include "checkpoint/drafter_config.h"

#include <algorithm>

#include "base/format.h"
#include "ops/draft_layers.h"
#include "ops/drafts.h"

namespace plait {
namespace {

constexpr std::string_view kWrongTarget = "Use a drafter that was trained for this model.";
constexpr Family kEagle3{.architecture = "LlamaForCausalLMEagle3"};
constexpr Family kDFlash{.architecture = "DFlashDraftModel", .qk_norm = true};
constexpr Family kDFlash2{.architecture = "DFlash2DraftModel", .qk_norm = true};

void require_same(const Settings& settings, std::string_view key, int value, int target) {
  if (value != target) settings.refuse(key, str("The model's is {}. {}", target, kWrongTarget));
}

// `first` is the number that the list gives to the first layer's output.
std::vector<int> read_taps(const Settings& settings, std::string_view key, int first,
                           const ModelConfig& target) {
  std::vector<int> taps = settings.naturals(key);
  for (int& tap : taps) {
    tap -= first;
    if (tap < 0 || tap >= std::ssize(target.layers)) {
      settings.refuse(key, str("The model's layers are {} to {}. {}", first,
                               target.layers.size() - 1 + first, kWrongTarget));
    }
  }
  return taps;
}

void read_eagle3(const Settings& root, const ModelConfig& target, DrafterConfig& config) {
  constexpr std::string_view kIds = "eagle_aux_hidden_state_layer_ids";
  const Settings eagle = root.child("eagle_config");
  root.expect("num_hidden_layers", {"1"});
  root.expect("use_sliding_window", {"false"});
  eagle.expect("use_aux_hidden_state", {"true"});
  root.ignore({"decoder_sparse_step"});
  const char* const width = root.has("target_hidden_size") ? "target_hidden_size" : "hidden_size";
  require_same(root, width, root.integer(width, 1, INT32_MAX), target.hidden);

  const auto layers = static_cast<int>(target.layers.size());
  config.taps = read_taps(eagle, kIds, 0, target);
  if (root.has(kIds)) config.taps = read_taps(root, kIds, 1, target);
  if (config.taps.empty()) config.taps = {1, layers / 2 - 1, layers - 4};
  if (std::ranges::min(config.taps) < 0) {
    root.refuse(kIds, str("The usual layers need a model of 4 or more. {}", kWrongTarget));
  }
  const auto flag = [&](std::string_view key) { return root.flag(key, eagle.flag(key, false)); };
  config.kind = Eagle3Config{
      .draft_vocabulary = root.integer("draft_vocab_size", 1, target.vocabulary, target.vocabulary),
      .norm_before_residual = flag("norm_before_residual"),
      .fc_norm = flag("fc_norm"),
      .norm_output = flag("norm_output")};
  for (const Settings& settings : {root, eagle}) {
    settings.expect("norm_before_fc", {"false"});
    settings.expect("parallel_drafting", {"false"});
  }
  eagle.refuse_unread_keys();
}

// Unless the config says, sliding layers are causal and full ones see their whole block.
std::vector<AttentionMask> read_masks(const Settings& root, const Settings& own, size_t layers) {
  std::vector<std::string> types = root.texts("layer_types");
  if (types.empty()) {
    types.assign(layers,
                 root.flag("use_sliding_window", false) ? "sliding_attention" : "full_attention");
  }
  if (types.size() != layers) root.refuse("layer_types", "Give an entry for each layer.");
  std::vector<AttentionMask> masks;
  for (const std::string& type : types) {
    const bool sliding = type == "sliding_attention";
    if (!sliding && type != "full_attention") {
      root.refuse("layer_types", str("{} is not implemented. Use another drafter.", type));
    }
    masks.push_back(
        {.window = sliding ? root.integer("sliding_window", kMaxDrafts + 1, INT32_MAX) : 0,
         .whole_block = !root.flag("is_causal", own.flag("causal", sliding))});
  }
  return masks;
}

void read_dflash(const Settings& root, const ModelConfig& target, DrafterConfig& config) {
  const Settings own = root.child("dflash_config");
  const auto holder = [&](std::string_view key) { return own.has(key) ? own : root; };
  const auto integer = [&](std::string_view key, int least, int most) {
    return holder(key).integer(key, least, most);
  };
  const auto layers = static_cast<int>(target.layers.size());
  require_same(root, "hidden_size", config.model.hidden, target.hidden);
  require_same(root, "num_target_layers", root.integer("num_target_layers", 1, INT32_MAX, layers),
               layers);
  config.taps = read_taps(holder("target_layer_ids"), "target_layer_ids", 0, target);
  if (config.taps.empty())
    own.refuse("target_layer_ids", "List the layers that the drafter reads.");

  DFlashConfig dflash{.block = integer("block_size", 2, 1024),
                      .mask_token = integer("mask_token_id", 0, target.vocabulary - 1),
                      .masks = read_masks(root, own, config.model.layers.size())};
  if (config.model.family.architecture == kDFlash2.architecture) {
    dflash.conv_taps = integer("conv_kernel_size", 1, kMaxDrafts + 1);
    dflash.conv_group = integer("conv_group_size", 1, target.hidden);
    if (target.hidden % dflash.conv_group != 0) {
      own.refuse("conv_group_size", "Set it to a divisor of hidden_size.");
    }
    dflash.selector_rank = integer("selector_rank", 1, 4096);
    dflash.selector_candidates =
        integer("selector_top_k", 1, std::min(kMostCandidates, target.vocabulary));
  }
  for (const Settings& settings : {root, own}) {
    settings.expect("input_embedding_scale", {"1", "1.0"});
    settings.expect("output_multiplier", {"1", "1.0"});
    settings.expect("final_logit_softcapping", {"null"});
  }
  root.ignore({"block_size", "target_layer_ids"});  // Where both places have them.
  own.refuse_unread_keys();
  config.kind = dflash;
}

}  // namespace

DrafterConfig read_drafter_config(const std::string& path, const ModelConfig& target) {
  const Settings root = Settings::read(path);
  const std::vector<std::string> names = root.texts("architectures");
  const std::string name = names.empty() ? "" : names.front();
  DrafterConfig config;
  for (const Family& family : {kEagle3, kDFlash, kDFlash2}) {
    if (name == family.architecture) config.model.family = family;
  }
  if (!config.model.family.architecture.empty()) {
    read_layer_sizes(root, config.model);
    (name == kEagle3.architecture ? read_eagle3 : read_dflash)(root, target, config);
    config.model.quantization = read_quantization(root.child("quantization_config"));
    root.ignore({"auto_map", "tie_word_embeddings", "sliding_window", "use_sliding_window",
                 "max_window_layers"});
    note_foreign_keys(root, config.model);
  } else if (std::ranges::count(families(), name, &Family::architecture) > 0) {
    config.model = read_model_config(path);
    if (config.model.deepseek)
      root.refuse(
          "architectures",
          "That cannot draft for another model. Name a smaller one of the target's family.");
  } else {
    root.refuse(
        "architectures",
        str("Plait drafts with {}, {}, {}, and the models that it serves. Use one of those.",
            kEagle3.architecture, kDFlash.architecture, kDFlash2.architecture));
  }
  if (config.model.vocabulary != target.vocabulary) {
    throw ConfigError(
        str("{}: the drafter's vocabulary has {} tokens, and the model's has {}. Use a drafter "
            "with the model's tokenizer.",
            path, config.model.vocabulary, target.vocabulary));
  }
  return config;
}

}  // namespace plait
