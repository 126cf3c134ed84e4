// `plait trace`: diff, experts and replay. They print to standard output, and return the exit
// status: as for diff(1), 1 means a difference and 2 trouble.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/startup.h"

namespace plait {

inline constexpr int kTroubleStatus = 2;

struct DiffFlags {
  std::string a;
  std::string b;
  std::optional<double> tolerance;
};

struct ExpertsFlags {
  std::string file;
};

struct ReplayFlags {
  std::string file;
  std::optional<double> tolerance;
};

int run_diff(const DiffFlags& flags);
int run_experts(const ExpertsFlags& flags);
// Its own trace goes to the file of --trace, or to a temporary one.
int run_replay(ModelFlags model_flags, const ReplayFlags& flags, Launch& launch);

// The flags that load a trace's model. Throws ConfigError.
std::vector<std::string> recorded_arguments(const std::string& file);

}  // namespace plait
