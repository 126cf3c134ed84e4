// What each op writes, as far as that is defined and the same whatever else the step holds. Rings
// are left out: they hold copies of traced inputs, among entries that may be anything.
#pragma once

#include <string_view>
#include <vector>

#include "ops/backend.h"

namespace plait::trace {

// Those below, and `logits` for the sampler's input.
inline constexpr std::string_view kTracedOps =
    "embed, gather_rows, rms_norm, linear, norm_linear, attention, gated_delta, mlp, moe, logits, "
    "steer, shift_rows, block_conv, spread_logits, add_logits, mx_norm, mx_linear, mx_experts, "
    "mix_streams, gate_streams, pool_groups, store_entries, turn_queries, choose_entries, "
    "sparse_attention, take_ngrams, merge_choices, partial_attention, all_reduce, all_gather, "
    "combine";

// Tensors that readers know. Every layout of ranks has the first four, and the logits.
inline constexpr const char* kResidual = "residual";
inline constexpr const char* kExperts = "experts";
inline constexpr const char* kEntries = "entries";
inline constexpr const char* kBlocks = "blocks";
inline constexpr const char* kPages = "pages";
inline constexpr const char* kState = "state";

struct OpOutput {
  const char* name = nullptr;
  DigestArgs source;    // Without `out`.
  int first_row = 0;    // Of the batch, where the op works on a range of its rows.
  bool masked = false;  // −∞ is nothing wrong here.
};

using OpOutputs = std::vector<OpOutput>;

inline OpOutput rows_of(const char* name, const Tensor& x) { return {name, {.x = x}}; }

// Ops that keep books.
template <typename Args>
OpOutputs outputs_of(const Args& /*args*/) {
  return {};
}

OpOutputs outputs_of(const EmbedArgs& args);
OpOutputs outputs_of(const GatherRowsArgs& args);
OpOutputs outputs_of(const RmsNormArgs& args);
OpOutputs outputs_of(const LinearArgs& args);
OpOutputs outputs_of(const NormLinearArgs& args);
OpOutputs outputs_of(const AttentionArgs& args);
OpOutputs outputs_of(const GatedDeltaArgs& args);
OpOutputs outputs_of(const MlpArgs& args);
OpOutputs outputs_of(const MoeArgs& args);
OpOutputs outputs_of(const SteerArgs& args);
OpOutputs outputs_of(const ShiftRowsArgs& args);
OpOutputs outputs_of(const BlockConvArgs& args);
OpOutputs outputs_of(const SpreadLogitsArgs& args);
OpOutputs outputs_of(const AddLogitsArgs& args);
OpOutputs outputs_of(const MxNormArgs& args);
OpOutputs outputs_of(const MxLinearArgs& args);
OpOutputs outputs_of(const MxExpertsArgs& args);
OpOutputs outputs_of(const MixStreamsArgs& args);
OpOutputs outputs_of(const GateStreamsArgs& args);
OpOutputs outputs_of(const PoolGroupsArgs& args);
OpOutputs outputs_of(const StoreEntriesArgs& args);
OpOutputs outputs_of(const TurnQueriesArgs& args);
OpOutputs outputs_of(const ChooseEntriesArgs& args);
OpOutputs outputs_of(const SparseAttentionArgs& args);
OpOutputs outputs_of(const TakeNgramsArgs& args);
OpOutputs outputs_of(const MergeChoicesArgs& args);
OpOutputs outputs_of(const PartialAttentionArgs& args);
OpOutputs outputs_of(const AllReduceArgs& args);
OpOutputs outputs_of(const AllGatherArgs& args);
OpOutputs outputs_of(const CombineArgs& args);

}  // namespace plait::trace
