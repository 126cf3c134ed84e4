// A drafter's config.json, checked against its target's.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "checkpoint/model_config.h"

namespace plait {

struct Eagle3Config {
  int draft_vocabulary = 0;
  bool norm_before_residual = false;
  bool fc_norm = false;
  bool norm_output = false;
};

struct DFlashConfig {
  int block = 0;  // The anchor and its drafts, as trained.
  int32_t mask_token = 0;
  std::vector<AttentionMask> masks;  // By layer.
  // DFlash2's, and otherwise 0.
  int conv_taps = 0;
  int conv_group = 0;
  int selector_rank = 0;
  int selector_candidates = 0;
};

struct DrafterConfig {
  ModelConfig model;
  std::vector<int> taps;  // The target's layers, from 0, whose outputs it reads.
  std::variant<std::monostate, Eagle3Config, DFlashConfig> kind;  // The first: a language model.
};

// Throws ConfigError.
DrafterConfig read_drafter_config(const std::string& path, const ModelConfig& target);

}  // namespace plait
