// --speculative-config and --no-speculation.
#pragma once

#include <string>

#include "models/drafters/options.h"

namespace plait {

struct SpeculationFlags {
  std::string config;
  bool off = false;
  bool or_look_up = false;  // Without either flag, a model with no drafter of its own gets ngram.
};

struct SpeculationRequest {
  SpeculationOptions options;  // Without the folder.
  std::string model;           // The drafter's folder or hub name, if it has one.
  std::string revision;
  bool adaptive = true;
};

// Throws ConfigError.
SpeculationRequest read_speculation(const SpeculationFlags& flags);

}  // namespace plait
