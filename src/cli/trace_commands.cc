#include "cli/trace_commands.h"

#include <cstdio>
#include <cstdlib>

#include "base/scratch_folder.h"
#include "cli/trace_header.h"
#include "engine/replay.h"
#include "trace/reading/diff.h"
#include "trace/reading/expert_load.h"
#include "trace/reading/reader.h"

namespace plait {
namespace {

void require_same_run(const trace::TraceReader& reader, const Json& run) {
  for (const char* key : {"architecture", "shape", "layout"}) {
    if (reader.header()[key] == run[key]) continue;
    throw ConfigError(
        str("{} was made with the {} {}, and this run has {}. Its steps fit no "
            "other, so drop the flag or the model that changes it.",
            reader.name(), key, reader.header()[key].dump(), run[key].dump()));
  }
}

}  // namespace

int run_diff(const DiffFlags& flags) {
  const trace::Comparison comparison = trace::compare_traces(flags.a, flags.b, flags.tolerance);
  std::fputs(describe(comparison).c_str(), stdout);
  return comparison.differences.empty() ? EXIT_SUCCESS : EXIT_FAILURE;
}

int run_experts(const ExpertsFlags& flags) {
  std::fputs(trace::describe_expert_load(flags.file).c_str(), stdout);
  return EXIT_SUCCESS;
}

int run_replay(ModelFlags model_flags, const ReplayFlags& flags, Launch& launch) {
  trace::TraceReader reader(flags.file);
  trace::Script script(reader);
  std::filesystem::path& output = model_flags.watch.trace.file;
  if (std::error_code error; std::filesystem::equivalent(output, flags.file, error))
    throw ConfigError(str("--trace would overwrite {}. Name another file.", flags.file));
  const ScratchFolder folder;
  if (output == trace::kFileToCome) output = folder.path() / "replay.jsonl";

  Startup startup(model_flags, &launch);
  require_same_run(reader, describe_run(model_flags, startup.info(), startup.backend()));
  const auto recorder = startup.make_recorder(model_flags);
  replay(script, startup.backend(), startup.load(), startup.engine_options(), startup.ranks(),
         *recorder);
  return run_diff({flags.file, output, flags.tolerance});
}

std::vector<std::string> recorded_arguments(const std::string& file) {
  const Json arguments = trace::TraceReader(file).header()["arguments"];
  std::vector<std::string> checked;
  for (const Json& argument : arguments) {
    if (!argument.is_string() || !loads_model(argument.get<std::string>()))
      throw ConfigError(
          str("The header of {} is damaged: no trace records {:.60}.", file, argument.dump()));
    checked.push_back(argument);
  }
  return checked;
}

}  // namespace plait
