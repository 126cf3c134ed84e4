// The text that `plait bench` prints. Each function returns whole lines.
#pragma once

#include <optional>
#include <string>

#include "cli/bench_measure.h"

namespace plait::bench {

struct DeviceLimits {
  bool is_host = false;
  double read_bytes_per_second = 0;
  std::optional<double> graph_overhead_seconds;  // Absent when steps do not run as graphs.
};

std::string report_workload(const Workload& workload);
std::string report_inspection(const Inspection& inspection);
// `counts` gives the bytes and arithmetic that the rates are held against.
std::string report_rates(const Workload& workload, const Timing& timing, const Profile& counts,
                         const DeviceLimits& device);
std::string report_profile(const Profile& profile, const DeviceLimits& device);
// How each figure was measured.
std::string report_method(const DeviceLimits& device, bool profiled);

}  // namespace plait::bench
