// The measurements behind `plait bench`.
#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "engine/engine.h"
#include "trace/activation_check.h"
#include "trace/profiler.h"

namespace plait::bench {

inline const SamplingParams kSampling{.temperature = 1, .top_k = 20, .top_p = 0.95F};

// Requests that arrive together, with random prompts, and that stop only at their length.
struct Workload {
  int streams = 0;
  int input_tokens = 0;
  int output_tokens = 0;
  int ways = 1;  // The steps that they are shared among, by stages and replicas.

  // A step in which its whole share of the streams decodes, and nothing else happens.
  bool is_steady(const StepShape& shape) const {
    return shape.generating_seqs >= streams / ways && shape.seqs == shape.generating_seqs &&
           shape.samples == shape.rows;
  }
};

struct Subject {
  Backend& backend;
  const Model& model;
  EngineOptions options;
  Ranks* ranks = nullptr;
  trace::Recorder* recorder = nullptr;

  // Other ranks profile that workload, if it has streams. See cli/bench_ranks.h.
  Engine start_engine(const StepCallback& on_step = {}, const Workload& profiled = {}) const;
};

Profiler make_profiler(Backend& backend, const Workload& workload);

// Sums over the runs.
struct Timing {
  int runs = 0;
  double startup_seconds = 0;  // Of the engine, once: sizing, memory and graphs.
  MemoryReport memory;
  uint64_t preemptions = 0;
  // By the host's clock.
  double prefill_seconds = 0;  // From submission until the last prompt has given its first token.
  int steady_steps = 0;
  double steady_seconds = 0;
  // By the device's clock, for the steady steps. See StepRecord.
  double work_seconds = 0;
  double gap_seconds = 0;
  // The steady steps again, by their count of drafts.
  struct Part {
    int steps = 0;
    int tokens = 0;
    double seconds = 0;
  };
  std::map<int, Part> by_depth;
};

// Through an ordinary engine. A short workload is run several times.
Timing time_workload(const Subject& subject, const Workload& workload);

// These run the prompts and the first few steady steps, without graphs. The first waits for the
// device after each op of two steps, so the times in its profile mean nothing.
struct Inspection {
  Profile profile;
  ActivationReport activations;
};
Inspection inspect_workload(const Subject& subject, const Workload& workload);
// Other ranks then send reports of their own.
Profile profile_workload(const Subject& subject, const Workload& workload);

// What a graph of one tiny kernel takes between two events: at least the time in which a step's
// graph is being started and ended with no kernel running. Nothing on a device without graphs.
std::optional<double> measure_graph_overhead_seconds(Backend& backend);

}  // namespace plait::bench
