// From a step's probes to its ops' lines in the trace, their dumps, and their faults.
#pragma once

#include "trace/values/options.h"
#include "trace/values/probe_log.h"
#include "trace/watcher.h"

namespace plait::trace {

void report_ops(const WatchedStep& step, std::span<const ProbePage> pages,
                const TraceOptions& options, int rank, StepReport& report);

}  // namespace plait::trace
