// The scales that quantisers store for an FP8 KV cache.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/weight_source.h"

namespace plait {

// Whether a tensor is such a scale, or one for FP8 queries or probabilities, which Plait has not.
bool is_cache_scale(std::string_view tensor);

// `module` is an attention layer, such as "model.layers.3.self_attn".
bool has_cache_scales(const WeightSource& source, const std::string& module);

// A scale for each head's keys, then for each head's values, with 1 for those that are not stored.
// Empty if none is. Throws ConfigError.
std::vector<float> read_cache_scales(WeightSource& source, const std::string& module, int kv_heads);

}  // namespace plait
