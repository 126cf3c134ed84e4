// `plait bench` on several ranks. Each times its own ops, and rank 0 prints for all.
#pragma once

#include <string>

#include "cli/bench_measure.h"
#include "parallel/ranks.h"

namespace plait::bench {

// As `follow`, for an engine from Subject::start_engine.
void follow_one_engine(Backend& backend, const Model& model, Ranks& ranks);

// On rank 0, after profile_workload: where each rank's time went, in whole lines.
std::string report_ranks(Ranks& ranks, const Profile& own);

}  // namespace plait::bench
