// The reference's ops, as functions. Their contracts are in ops/.
#pragma once

#include "ops/backend.h"

namespace plait::reference {

void embed(const EmbedArgs& args);
void gather_rows(const GatherRowsArgs& args);
void rms_norm(const RmsNormArgs& args);
void linear(const LinearArgs& args);
void attention(const AttentionArgs& args);
void gated_delta(const GatedDeltaArgs& args);
void route(const RouteArgs& args);
void experts(const ExpertsArgs& args);
void steer(const SteerArgs& args);
void sample(const SampleArgs& args);
void filter(const FilterArgs& args);
void score(const ScoreArgs& args);

// `attention`, with outputs for the chosen rows alone, so that long contexts can be judged.
void attention_for_rows(const AttentionArgs& args, std::span<const int> rows);

}  // namespace plait::reference
