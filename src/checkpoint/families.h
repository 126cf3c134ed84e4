// The architectures that Plait serves, and what their config.json leaves unsaid.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace plait {

enum class AttentionBias : uint8_t { kAsConfigured, kInputsOnly };

enum class FeedForward : uint8_t { kDense, kExperts, kExpertsAndShared };

struct Family {
  std::string_view architecture;
  // Has Gated DeltaNet layers, gated attention with partial rotation, and zero-centred norms.
  bool hybrid = false;
  // Has a vision tower beside the language model, whose settings are in text_config.
  bool multimodal = false;
  // The Gated DeltaNet input projections are two tensors, their rows grouped by key head.
  bool interleaved = false;
  bool qk_norm = false;
  bool deepseek = false;  // Described by DeepSeekConfig, and by none of the other fields.
  AttentionBias attention_bias = AttentionBias::kAsConfigured;
  FeedForward feed_forward = FeedForward::kDense;
  int default_head_dim = 0;  // Zero: the hidden size over the heads.
};

std::span<const Family> families();

}  // namespace plait
