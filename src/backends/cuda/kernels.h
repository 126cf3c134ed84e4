// The ops, as functions that queue kernels. Their contracts are in ops/.
#pragma once

#include "backends/cuda/queue.h"
#include "ops/backend.h"

namespace plait::cuda {

void begin_step(Queue& queue, const BeginStepArgs& args);
void narrow_step(Queue& queue, const NarrowStepArgs& args);
void embed(Queue& queue, const EmbedArgs& args);
void gather_rows(Queue& queue, const GatherRowsArgs& args);
void rms_norm(Queue& queue, const RmsNormArgs& args);
void linear(Queue& queue, const LinearArgs& args);
void norm_linear(Queue& queue, const NormLinearArgs& args);
void mlp(Queue& queue, const MlpArgs& args);
void route(Queue& queue, const RouteArgs& args);
void experts(Queue& queue, const ExpertsArgs& args);
void moe(Queue& queue, const MoeArgs& args);
void attention(Queue& queue, const AttentionArgs& args);
void gated_delta(Queue& queue, const GatedDeltaArgs& args);
void steer(Queue& queue, const SteerArgs& args);
void sample(Queue& queue, const SampleArgs& args);
void filter(Queue& queue, const FilterArgs& args);
void score(Queue& queue, const ScoreArgs& args);

void begin_drafts(Queue& queue, const BeginDraftsArgs& args);
void take_drafts(Queue& queue, const TakeDraftsArgs& args);
void accept(Queue& queue, const AcceptArgs& args);
void look_up(Queue& queue, const LookUpArgs& args);
void shift_rows(Queue& queue, const ShiftRowsArgs& args);
void block_conv(Queue& queue, const BlockConvArgs& args);
void spread_logits(Queue& queue, const SpreadLogitsArgs& args);
void select_drafts(Queue& queue, const SelectDraftsArgs& args);
void add_logits(Queue& queue, const AddLogitsArgs& args);

void mx_norm(Queue& queue, const MxNormArgs& args);
void mx_linear(Queue& queue, const MxLinearArgs& args);
void mx_experts(Queue& queue, const MxExpertsArgs& args);
void mix_streams(Queue& queue, const MixStreamsArgs& args);
void gate_streams(Queue& queue, const GateStreamsArgs& args);
void pool_groups(Queue& queue, const PoolGroupsArgs& args);
void store_entries(Queue& queue, const StoreEntriesArgs& args);
void turn_queries(Queue& queue, const TurnQueriesArgs& args);
void score_entries(Queue& queue, const ScoreEntriesArgs& args);
void choose_entries(Queue& queue, const ChooseEntriesArgs& args);
void sparse_attention(Queue& queue, const SparseAttentionArgs& args);

void adopt_step(Queue& queue, const AdoptStepArgs& args);
void copy_stack(Queue& queue, const CopyStackArgs& args);
void sum_stack(Queue& queue, const SumStackArgs& args);
void merge_stack(Queue& queue, const MergeStackArgs& args);
void list_best(Queue& queue, const ListBestArgs& args);
void spread_best(Queue& queue, const SpreadBestArgs& args);
void merge_choices(Queue& queue, const MergeChoicesArgs& args);
void partial_attention(Queue& queue, const PartialAttentionArgs& args);

void digest(Queue& queue, const DigestArgs& args);

}  // namespace plait::cuda
