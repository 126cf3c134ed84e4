// Rotary position settings, reduced to what ops/attention.h takes.
#pragma once

#include <vector>

#include "checkpoint/settings.h"

namespace plait {

struct RopeConfig {
  std::vector<float> frequencies;  // Radians per position, for each rotated pair.
  float magnitude = 1;
  int max_positions = 0;  // YaRN may reach beyond max_position_embeddings.
};

// `text` holds the language model's settings. A `partial` family may rotate only part of each head.
RopeConfig read_rope_config(const Settings& text, int head_dim, bool partial,
                            const char* theta_key = "rope_theta");

// Without any scaling, for `dims` rotated values.
std::vector<float> rope_frequencies(double theta, int dims);

}  // namespace plait
