#include "models/state_summary.h"

#include "base/format.h"
#include "checkpoint/cache_scales.h"

namespace plait {

std::string summarize_state(const ModelConfig& config, const WeightSource& source,
                            const std::string& prefix) {
  size_t attention = 0;
  size_t scaled = 0;
  for (size_t i = 0; i < config.layers.size(); ++i) {
    if (config.layers[i].gated_delta) continue;
    ++attention;
    scaled += has_cache_scales(source, str("{}layers.{}.self_attn", prefix, i)) ? 1 : 0;
  }
  std::string text;
  if (config.attention.cache_dtype != DType::kF8E4M3) {
    if (scaled > 0) text = "; BF16 KV cache, so its stored FP8 scales are not used";
  } else if (scaled == 0) {
    text = "; FP8 KV cache with scales of 1, since none are stored";
  } else {
    text = "; FP8 KV cache with stored scales";
    if (scaled < attention)
      text += str(" in {} of {} layers, and 1 in the rest", scaled, attention);
  }
  if (attention < config.layers.size() && config.gated_delta.state_dtype != DType::kF32) {
    text += str("; {} recurrent state", name_of(config.gated_delta.state_dtype));
  }
  return text;
}

}  // namespace plait
