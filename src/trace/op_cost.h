// The least that each op must read, write and compute, whatever its kernels really do.
#pragma once

#include <span>
#include <string>

#include "ops/backend.h"

namespace plait {

struct Cost {
  double weight_bytes = 0;
  double paged_bytes = 0;  // State that grows with the context.
  double fixed_bytes = 0;  // Windows, and recurrent state: read, and written when its log is full.
  double activation_bytes = 0;
  double flops = 0;

  // What no fusing of ops could avoid.
  double stored_bytes() const { return weight_bytes + paged_bytes + fixed_bytes; }
  double bytes() const { return stored_bytes() + activation_bytes; }

  Cost& operator+=(const Cost& other);
};

// What a rank does in an op. All but the first include the wait for other ranks.
enum class Activity : uint8_t { kKernels, kAllReduce, kGather, kCombine, kHandOver };

struct OpCost {
  std::string label;  // The op's name, and the shapes that tell its uses apart.
  Cost cost;
  Activity activity = Activity::kKernels;
};

OpCost cost_of(const EmbedArgs& args);
OpCost cost_of(const GatherRowsArgs& args);
OpCost cost_of(const RmsNormArgs& args);
OpCost cost_of(const LinearArgs& args);
OpCost cost_of(const NormLinearArgs& args);
OpCost cost_of(const MlpArgs& args);
OpCost cost_of(const RouteArgs& args);
OpCost cost_of(const SampleArgs& args);
OpCost cost_of(const SteerArgs& args);
OpCost cost_of(const FilterArgs& args);
OpCost cost_of(const ScoreArgs& args);
OpCost cost_of(const GatedDeltaArgs& args);
// `seqs` is a host copy of the batch's.
OpCost cost_of(const AttentionArgs& args, std::span<const SeqInfo> seqs);

OpCost cost_of(const MxNormArgs& args);
OpCost cost_of(const MxLinearArgs& args);
OpCost cost_of(const MixStreamsArgs& args);
OpCost cost_of(const GateStreamsArgs& args);
OpCost cost_of(const PoolGroupsArgs& args);
OpCost cost_of(const StoreEntriesArgs& args);
OpCost cost_of(const TurnQueriesArgs& args);
OpCost cost_of(const StageNgramsArgs& args);
OpCost cost_of(const TakeNgramsArgs& args);
OpCost cost_of(const ScoreEntriesArgs& args, std::span<const SeqInfo> seqs);
OpCost cost_of(const ChooseEntriesArgs& args, std::span<const SeqInfo> seqs);
OpCost cost_of(const SparseAttentionArgs& args, std::span<const SeqInfo> seqs);

OpCost cost_of(const ListBestArgs& args);
OpCost cost_of(const SpreadBestArgs& args);
OpCost cost_of(const MergeChoicesArgs& args);
OpCost cost_of(const PartialAttentionArgs& args, std::span<const SeqInfo> seqs);
// The bytes of these are those of the rank's own message.
OpCost cost_of(const AllReduceArgs& args);
OpCost cost_of(const AllGatherArgs& args);
OpCost cost_of(const CombineArgs& args);
OpCost cost_of(const HandOverArgs& args);

// These leave out the routed experts' bytes: add bytes_per_expert for each that was chosen.
OpCost cost_of(const ExpertsArgs& args);
OpCost cost_of(const MoeArgs& args);
OpCost cost_of(const MxExpertsArgs& args);
double bytes_per_expert(const ExpertBank& bank);

}  // namespace plait
