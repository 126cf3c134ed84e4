// The ops, a file for each kind. Their contracts are the headers of ops/.
#pragma once

#include "backends/cpu/context.h"
#include "ops/backend.h"

namespace plait::cpu {

void embed(const Context& context, const EmbedArgs& args);
void gather_rows(const Context& context, const GatherRowsArgs& args);
void rms_norm(const Context& context, const RmsNormArgs& args);
void linear(const Context& context, const LinearArgs& args);
void norm_linear(const Context& context, const NormLinearArgs& args);
void attention(const Context& context, const AttentionArgs& args);
void gated_delta(const Context& context, const GatedDeltaArgs& args);
void route(const Context& context, const RouteArgs& args);
void experts(const Context& context, const ExpertsArgs& args);
void steer(const Context& context, const SteerArgs& args);
void sample(const Context& context, const SampleArgs& args);
void filter(const Context& context, const FilterArgs& args);
void score(const Context& context, const ScoreArgs& args);

}  // namespace plait::cpu
