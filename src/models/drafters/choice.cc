#include "models/drafters/choice.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/format.h"
#include "ops/drafts.h"

namespace plait {
namespace {

constexpr int kUsualDrafts = 3;
constexpr int kUsualLookUps = 7;
constexpr int kLongestMatch = 64;

bool has_mtp_head(const WeightSource& weights) {
  return weights.has("mtp.fc.weight") || weights.has("mtp.norm.weight");
}

void require_mtp_head(const ModelConfig& target, const WeightSource& weights) {
  const bool dummy = weights.dummy_seed("mtp").has_value();
  if (!target.family.hybrid || !(dummy || has_mtp_head(weights))) {
    throw ConfigError(
        "The method mtp needs the MTP head of a Qwen3-Next or Qwen3.5 to 3.8 checkpoint, and this "
        "one has no such mtp.* tensors. Fine-tuning and quantising often drop them. Use a release "
        "that has them, or the method ngram.");
  }
  for (const char* tensor : {"mtp.layers.1.input_layernorm.weight", "mtp.embed_tokens.weight"}) {
    if (!weights.has(tensor)) continue;
    throw ConfigError(str("An MTP head with {} is not implemented. Use the method ngram.", tensor));
  }
}

bool has_dspark(const ModelConfig& target, const WeightSource& weights) {
  return target.deepseek && target.deepseek->dspark && weights.has("mtp.0.main_proj.weight");
}

// Returns its block size.
int require_dspark(const ModelConfig& target, const WeightSource& weights) {
  if (target.deepseek && target.deepseek->dspark &&
      (weights.dummy_seed("mtp") || has_dspark(target, weights))) {
    return target.deepseek->dspark->block;
  }
  throw ConfigError(
      "The method dspark needs the drafter of a DeepSeek-V4.1 checkpoint, and this one has no such "
      "mtp.* tensors. Use a release that has them, or the method ngram.");
}

void open_own_files(const SpeculationOptions& options, const ModelConfig& target,
                    const OpenWeights& open, DrafterChoice& choice) {
  if (options.folder.empty()) {
    throw ConfigError(
        str("The method {} needs a drafter. Name it as \"model\" in --speculative-config.",
            name_of(options.method)));
  }
  choice.config = read_drafter_config(options.folder / "config.json", target);
  constexpr std::array kOfKind{DraftMethod::kDraftModel, DraftMethod::kEagle3,
                               DraftMethod::kDFlash};
  choice.method = kOfKind.at(choice.config.kind.index());
  if (options.method != DraftMethod::kAuto && options.method != choice.method) {
    throw ConfigError(str("The drafter is a {}, which the method {} cannot run. Use the method {}.",
                          choice.config.model.family.architecture, name_of(options.method),
                          name_of(choice.method)));
  }
  choice.source = open(options.folder, choice.config.model.quantization);
}

// `block` is how many a drafter makes at once, if it works so.
int count_drafts(std::optional<int> asked, DraftMethod method, std::optional<int> block) {
  const int most = std::min(block.value_or(kMaxDrafts), kMaxDrafts);
  if (asked && (*asked < 1 || *asked > most)) {
    throw ConfigError(str("num_speculative_tokens must be from 1 to {}{}, but it is {}.", most,
                          most == kMaxDrafts               ? ""
                          : method == DraftMethod::kDSpark ? ", to fit dspark_block_size"
                                                           : ", to fit this drafter's block_size",
                          *asked));
  }
  return asked.value_or(block                           ? most
                        : method == DraftMethod::kNgram ? kUsualLookUps
                                                        : kUsualDrafts);
}

}  // namespace

std::string_view name_of(DraftMethod method) {
  constexpr std::array kNames{"none",        "auto",   "mtp",    "ngram",
                              "draft_model", "eagle3", "dflash", "dspark"};
  return kNames.at(static_cast<size_t>(method));
}

DrafterChoice choose_drafter(const SpeculationOptions& options, const ModelConfig& target,
                             const WeightSource& target_weights, const OpenWeights& open) {
  DrafterChoice choice{options.method, 0, options.least_match, options.most_match};
  if (options.method == DraftMethod::kAuto && options.folder.empty()) {
    choice.method = has_dspark(target, target_weights) ? DraftMethod::kDSpark
                    : has_mtp_head(target_weights)     ? DraftMethod::kMtp
                    : options.or_look_up               ? DraftMethod::kNgram
                                                       : DraftMethod::kNone;
  }
  if (target.deepseek && choice.method != DraftMethod::kNone &&
      choice.method != DraftMethod::kNgram && choice.method != DraftMethod::kDSpark) {
    throw ConfigError(str("DeepSeek-V4.1 cannot speculate with {}. Use the method dspark or ngram.",
                          choice.method == DraftMethod::kAuto
                              ? "another model"
                              : str("the method {}", name_of(choice.method))));
  }
  std::optional<int> block;
  switch (choice.method) {
    case DraftMethod::kNone:
      return choice;
    case DraftMethod::kMtp:
      require_mtp_head(target, target_weights);
      break;
    case DraftMethod::kDSpark:
      block = require_dspark(target, target_weights);
      break;
    case DraftMethod::kNgram:
      if (choice.least_match < 1 || choice.most_match > kLongestMatch ||
          choice.least_match > choice.most_match) {
        throw ConfigError(
            str("prompt_lookup_min and prompt_lookup_max must be in order, and from 1 to {}, but "
                "they are {} and {}.",
                kLongestMatch, choice.least_match, choice.most_match));
      }
      break;
    default:
      open_own_files(options, target, open, choice);
      if (const auto* dflash = std::get_if<DFlashConfig>(&choice.config.kind))
        block = dflash->block - 1;
  }
  choice.drafts = count_drafts(options.drafts, choice.method, block);
  // Its passes leave drafts behind those that the step before has left.
  choice.config.model.gated_delta.drafts = 2 * choice.drafts;
  return choice;
}

}  // namespace plait
