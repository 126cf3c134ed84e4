// DeepSeek-V4.1. docs/deepseek.md describes it.
#pragma once

#include <memory>

#include "models/builder.h"
#include "models/drafters/choice.h"
#include "models/load.h"

namespace plait::deepseek {

// Adds what config.json does not say: the precision, and Engram's token map. Throws ConfigError.
void settle(const LoadOptions& options, int vocabulary, DeepSeekConfig& config);

std::unique_ptr<Model> build_model(ModelBuilder& builder, const DrafterChoice& drafter);

}  // namespace plait::deepseek
