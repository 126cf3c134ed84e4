// The flags for traces and timelines, as settings.
#pragma once

#include <string>

#include "cli/flag_group.h"
#include "models/model.h"
#include "trace/time/options.h"
#include "trace/values/options.h"

namespace plait {

struct WatchFlags {
  trace::TraceOptions trace;
  trace::TimingOptions timing;
  bool forced = false;  // A trace is being replayed.
};

// They are in docs/tracing.md, and not in the help. The last adds those of the first two.
void add_trace_flags(CLI::App& app, trace::TraceOptions& options);
void add_timing_flags(CLI::App& app, trace::TimingOptions& options);
void add_watch_flags(CLI::App& app, WatchFlags& flags);

// vLLM's --profiler-config. Returns a notice of keys that have no effect, or nothing. Throws
// ConfigError, as the next does.
std::string read_profiler_config(const std::string& text, trace::TimingOptions& timing);

// Refuses a filter that can only leave the trace empty.
void check(const trace::TraceFilter& filter, const ModelInfo& model, int ranks);

}  // namespace plait
