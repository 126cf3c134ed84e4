#include "cli/watch_flags.h"

#include "base/format.h"
#include "base/json.h"
#include "cli/flag_forms.h"
#include "server/fields.h"
#include "trace/values/op_outputs.h"

namespace plait {
namespace {

using namespace declaring;

Setter path(std::filesystem::path& target) {
  return [&target](const std::string& value) {
    if (value.empty()) throw Error("a file's name");
    target = value;
  };
}

Setter names(trace::NameList& target, std::string_view known = {}) {
  return
      [&target, known](const std::string& value) { target = trace::NameList::parse(value, known); };
}

Setter numbers(trace::NumberSet& target,
               trace::NumberSet (*parse)(std::string_view) = trace::NumberSet::parse) {
  return [&target, parse](const std::string& value) { target = parse(value); };
}

}  // namespace

void add_trace_flags(CLI::App& app, trace::TraceOptions& options) {
  trace::TraceFilter& filter = options.filter;
  FlagGroup group(app, "");
  group.value("--trace", "FILE", "", path(options.file));
  group.value("--trace-layers", "LIST", "", numbers(filter.layers, trace::NumberSet::parse_layers));
  group.value("--trace-ops", "LIST", "", names(filter.ops, trace::kTracedOps));
  group.value("--trace-phases", "LIST", "", names(filter.phases, trace::kPhaseNames));
  group.value("--trace-ranks", "LIST", "", numbers(filter.ranks));
  group.value("--trace-steps", "LIST", "", numbers(filter.steps));
  group.value("--trace-dump", "LIST", "", names(filter.dumps, trace::kTracedOps));
  group.value("--trace-max-size", "MIB", "", [&options](const std::string& value) {
    double mebibytes = 0;
    number(mebibytes, 0.01, 1e9)(value);
    options.most_bytes = static_cast<uint64_t>(mebibytes * (1 << 20));
  });
}

void add_timing_flags(CLI::App& app, trace::TimingOptions& options) {
  FlagGroup group(app, "");
  group.value("--timeline", "FILE", "", path(options.file));
  group.value("--timeline-skip", "N", "", number(options.skipped_steps, 0, kMaxInt));
  group.value("--timeline-steps", "N", "", number(options.most_steps, 1, kMaxInt));
  group.toggle("--log-step-timing", "", options.logs);
  group.value("--log-step-timing-interval", "N", "", number(options.log_every, 1, kMaxInt));
}

void add_watch_flags(CLI::App& app, WatchFlags& flags) {
  add_trace_flags(app, flags.trace);
  add_timing_flags(app, flags.timing);
  FlagGroup group(app, "");
  group.value("--trace-requests", "LIST", "", names(flags.trace.filter.requests));
  group.toggle("--check-finite", "", flags.trace.check_finite);
}

std::string read_profiler_config(const std::string& text, trace::TimingOptions& timing) {
  constexpr std::string_view kFlag = "--profiler-config";
  const Json config = parse_object_flag(kFlag, text);
  std::string idle;
  try {
    Fields fields(config);
    fields.one_of("profiler", {"torch"});
    timing.folder = fields.required_text("torch_profiler_dir");
    if (timing.folder.empty()) throw RequestError("`torch_profiler_dir` must name a folder.");
    timing.skipped_steps = fields.integer("delay_iterations", 0).value_or(timing.skipped_steps);
    if (const int most = fields.integer("max_iterations", 0).value_or(0)) timing.most_steps = most;
    for (const auto& [key, value] : config.items()) {
      if (key == "profiler" || key == "torch_profiler_dir" || key == "delay_iterations" ||
          key == "max_iterations")
        continue;
      if (!key.starts_with("torch_profiler_") && key != "ignore_frontend") {
        throw RequestError(
            str("`{}` is not implemented. The keys are profiler, torch_profiler_dir, "
                "delay_iterations and max_iterations.",
                key));
      }
      idle += (idle.empty() ? "" : ", ") + key;
    }
  } catch (const RequestError& error) {
    throw ConfigError(str("{}: {}", kFlag, error.what()));
  }
  return idle.empty()
             ? ""
             : str("In {}, these tune PyTorch and have no effect in Plait: {}.", kFlag, idle);
}

void check(const trace::TraceFilter& filter, const ModelInfo& model, int ranks) {
  const auto require = [](const char* flag, const trace::NumberSet& set, int count) {
    if (set.last_start() < count) return;
    throw ConfigError(str("{} names {}, and they go from 0 to {}. Choose among those.", flag,
                          set.last_start(), count - 1));
  };
  require("--trace-layers", filter.layers, model.layers);
  require("--trace-ranks", filter.ranks, ranks);
  for (const std::string& op : filter.dumps.names) {
    if (filter.ops.has(op)) continue;
    throw ConfigError(
        str("--trace-dump names {}, which --trace-ops leaves out. Add it there.", op));
  }
}

}  // namespace plait
