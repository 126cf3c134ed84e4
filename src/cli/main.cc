#include <cstdlib>
#include <exception>

#include "base/log.h"
#include "cli/bench_ranks.h"
#include "cli/command_line.h"
#include "engine/follower.h"
#include "sampling/grammar.h"

namespace plait {
namespace {

int lead(const Command& command, Launch& launch) {
  if (const auto* flags = std::get_if<ServeFlags>(&command.action)) {
    return run_serve(command.model, *flags, launch);
  }
  if (const auto* flags = std::get_if<ChatFlags>(&command.action)) {
    return run_chat(command.model, *flags, launch);
  }
  if (const auto* flags = std::get_if<CheckFlags>(&command.action)) {
    return run_check(command.model, *flags, launch);
  }
  if (const auto* flags = std::get_if<ReplayFlags>(&command.action)) {
    return run_replay(command.model, *flags, launch);
  }
  if (const auto* flags = std::get_if<BatchFlags>(&command.action)) {
    return run_batch(command.model, *flags, launch);
  }
  const auto& options = std::get<BenchOptions>(command.action);
  check_workloads(options);
  Startup startup(command.model, &launch);
  const auto recorder = startup.make_recorder(command.model);
  return run_bench(startup.backend(), startup.load(), startup.engine_options(), options,
                   startup.ranks(), recorder.get());
}

// Every rank but 0. It tells that one of its own faults.
int assist(const Command& command, Launch& launch) {
  set_log_level(LogLevel::kError);
  Startup startup(command.model, &launch);
  Ranks& ranks = *startup.ranks();
  try {
    const Model& model = startup.load();
    const bool measures = std::holds_alternative<BenchOptions>(command.action);
    for (;;) (measures ? bench::follow_one_engine : follow)(startup.backend(), model, ranks);
  } catch (const Dismissed&) {
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    ranks.fail(error.what());
    return EXIT_FAILURE;
  }
}

int run(const std::vector<std::string>& arguments) {
  GrammarCompiler::use_helpers(arguments);
  const std::optional<Command> command = parse_command_line(arguments);
  if (!command) return EXIT_SUCCESS;
  if (const auto* flags = std::get_if<DiffFlags>(&command->action)) return run_diff(*flags);
  if (const auto* flags = std::get_if<ExpertsFlags>(&command->action)) return run_experts(*flags);
  Launch launch(command->model.parallel, arguments);
  return (launch.rank() == 0 ? lead : assist)(*command, launch);
}

}  // namespace
}  // namespace plait

int main(int argc, char** argv) {
  try {
    return plait::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    plait::log_error("{}", error.what());
    return argc > 1 && std::string_view(argv[1]) == "trace" ? plait::kTroubleStatus : EXIT_FAILURE;
  }
}
