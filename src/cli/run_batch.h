// `plait run-batch`: answers a file of requests.
#pragma once

#include <string>

#include "cli/running_model.h"

namespace plait {

struct BatchFlags {
  RequestFlags requests;
  std::string input_file;
  std::string output_file;
  bool log_stats = true;
};

// Returns 0, 2 if some lines failed, or 128 plus the signal that interrupted it.
int run_batch(const ModelFlags& model_flags, const BatchFlags& flags, Launch& launch);

}  // namespace plait
