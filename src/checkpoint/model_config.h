// config.json, checked and in one form for all families.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/deepseek_config.h"
#include "checkpoint/families.h"
#include "checkpoint/quantization.h"
#include "checkpoint/rope_config.h"
#include "ops/attention.h"
#include "ops/experts.h"
#include "ops/gated_delta.h"

namespace plait {

struct LayerKind {
  bool gated_delta = false;  // Otherwise attention.
  bool experts = false;      // Otherwise a dense MLP.
};

struct ModelConfig {
  Family family;
  std::vector<LayerKind> layers;
  int hidden = 0;
  int vocabulary = 0;
  float norm_epsilon = 0;
  bool tied_head = false;

  AttentionShape attention;
  bool qkv_bias = false;
  bool output_bias = false;
  RopeConfig rope;
  GatedDeltaShape gated_delta;

  int mlp_width = 0;
  Routing routing;
  int expert_width = 0;
  int shared_expert_width = 0;

  std::optional<DeepSeekConfig> deepseek;  // In place of the last two groups.

  Quantization quantization;
  std::vector<std::string> classifier_tokens;  // See ModelInfo.
  // Keys that are no setting of the architecture, and so are ignored here as in transformers.
  std::vector<std::string> foreign_keys;
};

// `overrides` is empty, or a JSON object merged over the file. Throws ConfigError.
ModelConfig read_model_config(const std::string& path, std::string_view overrides = {});

// The parts of that which drafters share. The first needs config.family; the second comes last.
void read_layer_sizes(const Settings& text, ModelConfig& config);
void note_foreign_keys(const Settings& settings, ModelConfig& config);

}  // namespace plait
