// What start-up says about the types of a model's state.
#pragma once

#include <string>

#include "checkpoint/model_config.h"
#include "checkpoint/weight_source.h"

namespace plait {

// "; FP8 KV cache with stored scales; F16 recurrent state", or empty where all is as by default.
// The names of the layers' tensors start with `prefix`.
std::string summarize_state(const ModelConfig& config, const WeightSource& source,
                            const std::string& prefix);

}  // namespace plait
