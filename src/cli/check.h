// `plait check`: runs the same prompts in every way that must give the same bits, and on the CPU.
#pragma once

#include "cli/startup.h"

namespace plait {

struct CheckFlags {
  double tolerance = 0.25;  // Against the CPU.
  bool against_cpu = true;
};

// Prints a table to standard output, and returns the exit status. The flags ask for a trace.
int run_check(const ModelFlags& model_flags, const CheckFlags& flags, Launch& launch);

}  // namespace plait
