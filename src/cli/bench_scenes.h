// The workloads of `plait bench` that have names: those of the prefix cache and the scheduler.
#pragma once

#include <optional>
#include <string>

#include "cli/bench_measure.h"

namespace plait::bench {

struct Scene {
  // Returns whole lines.
  std::string (*run)(const Subject& subject, int tokens);
  int tokens = 0;  // Of its long prompt.
};

// NAME or NAME:TOKENS. Nothing if the text does not start with a letter. Throws ConfigError.
std::optional<Scene> parse_scene(const std::string& text);

}  // namespace plait::bench
