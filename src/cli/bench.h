// `plait bench`: prefill and decode rates inside the process, beside the device's limits.
#pragma once

#include <string>
#include <vector>

#include "engine/engine.h"

namespace plait {

struct BenchOptions {
  std::vector<std::string> workloads;  // STREAMS:IN:OUT, or a name. None: the device's default.
  bool profile = false;                // Also time each op.
};

// Throws ConfigError for a malformed workload, so that it can be refused before a model is loaded.
void check_workloads(const BenchOptions& options);

// Prints to standard output, and returns the exit status.
int run_bench(Backend& backend, const Model& model, const EngineOptions& engine_options,
              const BenchOptions& options, Ranks* ranks = nullptr,
              trace::Recorder* recorder = nullptr);

}  // namespace plait
