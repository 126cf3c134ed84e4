#include "checkpoint/families.h"

#include <array>

namespace plait {
namespace {

constexpr Family qwen3(std::string_view architecture, FeedForward feed_forward, int head_dim) {
  return {.architecture = architecture,
          .qk_norm = true,
          .feed_forward = feed_forward,
          .default_head_dim = head_dim};
}

constexpr Family hybrid(std::string_view architecture, FeedForward feed_forward) {
  Family family = qwen3(architecture, feed_forward, 256);
  family.hybrid = true;
  return family;
}

constexpr Family with(bool Family::* trait, Family family) {
  family.*trait = true;
  return family;
}

// Qwen3.6 and 3.8 keep the names of 3.5.
constexpr std::array kFamilies{
    Family{.architecture = "LlamaForCausalLM"},
    Family{.architecture = "Qwen2ForCausalLM", .attention_bias = AttentionBias::kInputsOnly},
    qwen3("Qwen3ForCausalLM", FeedForward::kDense, 128),
    qwen3("Qwen3ForSequenceClassification", FeedForward::kDense, 128),
    qwen3("Qwen3MoeForCausalLM", FeedForward::kExperts, 0),
    with(&Family::interleaved, hybrid("Qwen3NextForCausalLM", FeedForward::kExpertsAndShared)),
    hybrid("Qwen3_5ForCausalLM", FeedForward::kDense),
    hybrid("Qwen3_5MoeForCausalLM", FeedForward::kExpertsAndShared),
    with(&Family::multimodal, hybrid("Qwen3_5ForConditionalGeneration", FeedForward::kDense)),
    with(&Family::multimodal,
         hybrid("Qwen3_5MoeForConditionalGeneration", FeedForward::kExpertsAndShared)),
    Family{.architecture = "DeepseekV41ForCausalLM", .multimodal = true, .deepseek = true},
};

}  // namespace

std::span<const Family> families() { return kFamilies; }

}  // namespace plait
