// The ops that models are written in. Each argument struct's header is that op's contract.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ops/attention.h"
#include "ops/best_logits.h"
#include "ops/collectives.h"
#include "ops/device.h"
#include "ops/digest.h"
#include "ops/draft_layers.h"
#include "ops/drafts.h"
#include "ops/experts.h"
#include "ops/gated_delta.h"
#include "ops/linear.h"
#include "ops/microscaled.h"
#include "ops/ngrams.h"
#include "ops/norm.h"
#include "ops/part.h"
#include "ops/rows.h"
#include "ops/sample.h"
#include "ops/scratch.h"
#include "ops/sparse_attention.h"
#include "ops/steer.h"
#include "ops/step.h"
#include "ops/streams.h"
#include "ops/weights.h"

namespace plait {

class Watcher;

// Ops join the device's queue in call order. They neither wait for it nor allocate, so any run of
// them can be captured; their working memory comes from scratch(). One thread calls at a time.
class Backend {
 public:
  virtual ~Backend() = default;

  // "reference", "cpu", "cuda" or "xpu".
  virtual std::string_view name() const = 0;
  virtual Device& device() = 0;
  virtual Scratch& scratch() = 0;

  // Whether it has kernels for such a matrix. No other may be loaded.
  virtual bool multiplies(const MatrixShape& shape) const { return !shape.e5m2; }
  // Copies weights to the device, repacked as its kernels like them.
  virtual Matrix load_matrix(const MatrixSource& source) = 0;
  // For people: how such a matrix is multiplied here.
  virtual std::string describe_kernel(const MatrixShape& /*shape*/) const {
    return std::string(name());
  }
  // Times a pass over a buffer far larger than the caches: the limit that decoding is held against.
  virtual double measure_read_bytes_per_second() = 0;

  // For back ends that watch another: where the next ops are. A phase is a kind of work that their
  // own names do not tell, by a name that lasts.
  virtual void begin_part(const StepPart& /*part*/) {}
  virtual void begin_layer(int /*index*/) {}
  virtual void begin_phase(std::string_view /*name*/) {}
  // Those among this one and the ones beneath it that follow whole steps. See trace/watcher.h.
  virtual std::vector<Watcher*> watchers() { return {}; }

  virtual void begin_step(const BeginStepArgs& args) = 0;
  virtual void narrow_step(const NarrowStepArgs& args) = 0;
  virtual void embed(const EmbedArgs& args) = 0;
  virtual void gather_rows(const GatherRowsArgs& args) = 0;
  virtual void rms_norm(const RmsNormArgs& args) = 0;
  virtual void linear(const LinearArgs& args) = 0;
  virtual void attention(const AttentionArgs& args) = 0;
  virtual void gated_delta(const GatedDeltaArgs& args) = 0;
  virtual void route(const RouteArgs& args) = 0;
  virtual void experts(const ExpertsArgs& args) = 0;
  virtual void steer(const SteerArgs& args) = 0;
  virtual void sample(const SampleArgs& args) = 0;
  virtual void filter(const FilterArgs& args) = 0;
  virtual void score(const ScoreArgs& args) = 0;

  virtual void begin_drafts(const BeginDraftsArgs& args) = 0;
  virtual void take_drafts(const TakeDraftsArgs& args) = 0;
  virtual void accept(const AcceptArgs& args) = 0;
  virtual void look_up(const LookUpArgs& args) = 0;
  virtual void shift_rows(const ShiftRowsArgs& args) = 0;
  virtual void block_conv(const BlockConvArgs& args) = 0;
  virtual void spread_logits(const SpreadLogitsArgs& args) = 0;
  virtual void select_drafts(const SelectDraftsArgs& args) = 0;
  virtual void add_logits(const AddLogitsArgs& args) = 0;

  virtual void mx_norm(const MxNormArgs& args) = 0;
  virtual void mx_linear(const MxLinearArgs& args) = 0;
  virtual void mx_experts(const MxExpertsArgs& args) = 0;
  virtual void mix_streams(const MixStreamsArgs& args) = 0;
  virtual void gate_streams(const GateStreamsArgs& args) = 0;
  virtual void pool_groups(const PoolGroupsArgs& args) = 0;
  virtual void store_entries(const StoreEntriesArgs& args) = 0;
  virtual void turn_queries(const TurnQueriesArgs& args) = 0;
  virtual void score_entries(const ScoreEntriesArgs& args) = 0;
  virtual void choose_entries(const ChooseEntriesArgs& args) = 0;
  virtual void sparse_attention(const SparseAttentionArgs& args) = 0;
  virtual void stage_ngrams(const StageNgramsArgs& args) = 0;
  virtual void take_ngrams(const TakeNgramsArgs& args) = 0;

  virtual void adopt_step(const AdoptStepArgs& args) = 0;
  virtual void copy_stack(const CopyStackArgs& args) = 0;
  virtual void sum_stack(const SumStackArgs& args) = 0;
  virtual void merge_stack(const MergeStackArgs& args) = 0;
  virtual void list_best(const ListBestArgs& args) = 0;
  virtual void spread_best(const SpreadBestArgs& args) = 0;
  virtual void merge_choices(const MergeChoicesArgs& args) = 0;
  virtual void partial_attention(const PartialAttentionArgs& args) = 0;

  virtual void digest(const DigestArgs& args) = 0;

  // Composed of those and a transport.
  virtual void all_reduce(const AllReduceArgs& args);
  virtual void all_gather(const AllGatherArgs& args);
  virtual void combine(const CombineArgs& args);
  virtual void hand_over(const HandOverArgs& args);

  // Fused ops. The defaults compose the ops above, and an override must give the same bits.
  virtual void norm_linear(const NormLinearArgs& args);
  virtual void mlp(const MlpArgs& args);
  virtual void moe(const MoeArgs& args);
};

}  // namespace plait
