// The settings of DeepSeek-V4.1, checked against each other and against what its ops assume.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/dtype.h"
#include "checkpoint/rope_config.h"
#include "ops/ngrams.h"

namespace plait {

struct DeepSeekLayer {
  int ratio = 0;            // Tokens for each record. With 0, it sees only its window.
  bool compresses = false;  // It makes the records that it and the next layers read,
  bool indexes = false;     // and likewise the selection among them.
  bool makes_candidates = false;
  bool takes_candidates = false;
  std::optional<int> engram;  // Its table.
};

struct ExpertCounts {
  int experts = 0;
  int top_k = 0;
};

struct DSparkConfig {
  int stages = 0;
  int block = 0;
  int markov_rank = 0;
  int32_t noise_token = 0;
  std::vector<int> taps;  // The layers whose inputs it reads.
  ExpertCounts counts;
};

// What flags make of the model's arithmetic.
struct DeepSeekPrecision {
  DType activations = DType::kBF16;
  bool rounds_inputs = true;  // Of microscaled matrices.
  bool packs_caches = true;
};

struct DeepSeekConfig {
  std::vector<DeepSeekLayer> layers;

  int heads = 0;
  int query_rank = 0;
  int groups = 0;
  int group_rank = 0;
  int window = 0;
  std::vector<float> window_frequencies;  // For layers without records.
  RopeConfig record_rope;

  int index_heads = 0;
  int selected = 0;
  int candidate_blocks = 0;  // 0 if no layer takes candidates.
  int candidate_block_size = 0;

  int mixer_iterations = 0;
  float mixer_delta = 0;

  ExpertCounts counts;
  int expert_width = 0;
  float routed_scale = 0;
  float swiglu_limit = 0;

  NgramLookup engram;  // Without the token map and the tables' contents.
  int folded_tokens = 0;

  std::optional<DSparkConfig> dspark;
  DeepSeekPrecision precision;
};

// `text` is text_config. Throws ConfigError.
DeepSeekConfig read_deepseek_config(const Settings& text, int layers, int vocabulary);

}  // namespace plait
