// The command line, as settings.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "cli/bench.h"
#include "cli/chat.h"
#include "cli/check.h"
#include "cli/run_batch.h"
#include "cli/serve.h"
#include "cli/trace_commands.h"

namespace plait {

struct Command {
  ModelFlags model;
  std::variant<ServeFlags, ChatFlags, BenchOptions, CheckFlags, ReplayFlags, DiffFlags,
               ExpertsFlags, BatchFlags>
      action;
};

// `arguments` lacks the program's name. Nothing, after printing, for --help and --version. Throws
// ConfigError.
std::optional<Command> parse_command_line(const std::vector<std::string>& arguments);

}  // namespace plait
