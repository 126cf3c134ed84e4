// The ops, as functions that queue their kernels. ops/ has their contracts.
#pragma once

#include "ops/backend.h"

namespace plait::xpu {

class Queue;

// step.cc
void begin_step(Queue& queue, const BeginStepArgs& args);
void adopt_step(Queue& queue, const AdoptStepArgs& args);
void begin_drafts(Queue& queue, const BeginDraftsArgs& args);
void take_drafts(Queue& queue, const TakeDraftsArgs& args);
void accept(Queue& queue, const AcceptArgs& args);
void look_up(Queue& queue, const LookUpArgs& args);

// rows.cc
void embed(Queue& queue, const EmbedArgs& args);
void gather_rows(Queue& queue, const GatherRowsArgs& args);
void copy_stack(Queue& queue, const CopyStackArgs& args);
void sum_stack(Queue& queue, const SumStackArgs& args);
void shift_rows(Queue& queue, const ShiftRowsArgs& args);
void block_conv(Queue& queue, const BlockConvArgs& args);
void spread_logits(Queue& queue, const SpreadLogitsArgs& args);
void add_logits(Queue& queue, const AddLogitsArgs& args);

// digest.cc
void digest(Queue& queue, const DigestArgs& args);

// products/
Matrix load_matrix(Queue& queue, Device& device, const MatrixSource& source);
void rms_norm(Queue& queue, const RmsNormArgs& args);
void linear(Queue& queue, const LinearArgs& args);
void norm_linear(Queue& queue, const NormLinearArgs& args);
void route(Queue& queue, const RouteArgs& args);
void experts(Queue& queue, const ExpertsArgs& args);
void moe(Queue& queue, const MoeArgs& args);

// attention/, and gated_delta.cc
void attention(Queue& queue, const AttentionArgs& args);
void gated_delta(Queue& queue, const GatedDeltaArgs& args);

// sampling/
void steer(Queue& queue, const SteerArgs& args);
void sample(Queue& queue, const SampleArgs& args);
void filter(Queue& queue, const FilterArgs& args);
void score(Queue& queue, const ScoreArgs& args);
void list_best(Queue& queue, const ListBestArgs& args);
void spread_best(Queue& queue, const SpreadBestArgs& args);
void select_drafts(Queue& queue, const SelectDraftsArgs& args);

}  // namespace plait::xpu
