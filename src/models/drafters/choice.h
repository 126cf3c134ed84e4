// SpeculationOptions, settled for one model.
#pragma once

#include <functional>
#include <memory>

#include "checkpoint/drafter_config.h"
#include "checkpoint/weight_source.h"
#include "models/drafters/options.h"

namespace plait {

struct DrafterChoice {
  DraftMethod method = DraftMethod::kNone;  // Never kAuto.
  int drafts = 0;
  int least_match = 0;
  int most_match = 0;
  // Of a drafter with files of its own.
  DrafterConfig config;
  std::unique_ptr<WeightSource> source;
};

using OpenWeights =
    std::function<std::unique_ptr<WeightSource>(const std::filesystem::path&, const Quantization&)>;

// Throws ConfigError for a drafter that is missing, or does not suit the target.
DrafterChoice choose_drafter(const SpeculationOptions& options, const ModelConfig& target,
                             const WeightSource& target_weights, const OpenWeights& open);

}  // namespace plait
