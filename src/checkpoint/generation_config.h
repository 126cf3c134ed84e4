// What a model's authors say about generating from it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

namespace plait {

// A setting is absent when the folder does not give it.
struct GenerationConfig {
  std::vector<int32_t> eos_token_ids;  // Distinct. The tokenizer may name one more.
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  std::optional<int> max_new_tokens;
};

// Reads generation_config.json, which may be absent, and adds the stop tokens of config.json.
// Throws ConfigError.
GenerationConfig read_generation_config(const std::filesystem::path& folder);

}  // namespace plait
