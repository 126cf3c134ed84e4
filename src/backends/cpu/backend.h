// The back end for CPUs.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ops/backend.h"

namespace plait::cpu {

struct Options {
  int threads = 0;  // 0 is every core that the process may use. No result depends on it.
  // One of instruction_sets(); empty is the first. Results may differ in their last bits.
  std::string instruction_set;
};

// Those that this build has kernels for and this CPU can run, fastest first: "AMX", "AVX3", ...
std::vector<std::string> instruction_sets();

// Throws ConfigError for options that this machine cannot meet.
std::unique_ptr<Backend> make_backend(const Options& options = {});

}  // namespace plait::cpu
