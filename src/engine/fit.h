// Fitting an engine's options to a model and a device.
#pragma once

#include "cache/cache.h"
#include "engine/options.h"
#include "models/model.h"
#include "runner/runner.h"

namespace plait {

class Ranks;

struct Fit {
  StepLimits limits;
  CacheOptions cache;
  EngineLimits engine;
  MemoryReport memory;  // Without the graphs.
};

// Dry-runs the model, and allocates nothing. Throws ConfigError with the flag to change.
// With `ranks`, all call it together, and settle on what the tightest of them can hold.
Fit fit_to_device(Backend& backend, const Model& model, const EngineOptions& options,
                  Ranks* ranks = nullptr);

// For rank 0: the same, after sending the options to any others, which are in `follow`.
Fit fit_all(Backend& backend, const Model& model, const EngineOptions& options, Ranks* ranks);

RunnerOptions runner_options(const Fit& fit, const EngineOptions& options, bool timed);

}  // namespace plait
