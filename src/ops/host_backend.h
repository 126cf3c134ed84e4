// The base of back ends whose memory is the host's.
#pragma once

#include <span>

#include "base/thread_pool.h"
#include "ops/backend.h"

namespace plait {

// It has the ops that keep books, or whose arithmetic is too slight to tune. Those of ops/host/ are
// plain FP32 loops around the back end's own products.
class HostBackend : public Backend {
 public:
  void begin_step(const BeginStepArgs& args) override;
  void narrow_step(const NarrowStepArgs& args) override;
  void begin_drafts(const BeginDraftsArgs& args) override;
  void take_drafts(const TakeDraftsArgs& args) override;
  void accept(const AcceptArgs& args) override;
  void look_up(const LookUpArgs& args) override;
  void shift_rows(const ShiftRowsArgs& args) override;
  void block_conv(const BlockConvArgs& args) override;
  void spread_logits(const SpreadLogitsArgs& args) override;
  void select_drafts(const SelectDraftsArgs& args) override;
  void add_logits(const AddLogitsArgs& args) override;

  void mx_norm(const MxNormArgs& args) override;
  void mx_linear(const MxLinearArgs& args) override;
  void mx_experts(const MxExpertsArgs& args) override;
  void mix_streams(const MixStreamsArgs& args) override;
  void gate_streams(const GateStreamsArgs& args) override;
  void pool_groups(const PoolGroupsArgs& args) override;
  void store_entries(const StoreEntriesArgs& args) override;
  void turn_queries(const TurnQueriesArgs& args) override;
  void score_entries(const ScoreEntriesArgs& args) override;
  void choose_entries(const ChooseEntriesArgs& args) override;
  void sparse_attention(const SparseAttentionArgs& args) override;
  void stage_ngrams(const StageNgramsArgs& args) override;
  void take_ngrams(const TakeNgramsArgs& args) override;

  void adopt_step(const AdoptStepArgs& args) override;
  void copy_stack(const CopyStackArgs& args) override;
  void sum_stack(const SumStackArgs& args) override;
  void merge_stack(const MergeStackArgs& args) override;
  void list_best(const ListBestArgs& args) override;
  void spread_best(const SpreadBestArgs& args) override;
  void merge_choices(const MergeChoicesArgs& args) override;
  void partial_attention(const PartialAttentionArgs& args) override;

  void digest(const DigestArgs& args) override;

 protected:
  // out = (matrix number `matrix`) · x, with all its rows, as if it were not gated.
  struct Piece {
    int matrix = 0;
    Tensor x;
    Tensor out;
  };

  virtual ThreadPool& pool() = 0;
  // The pieces have `rows` rows in all. A dry run may look only at how many pieces there are.
  virtual void multiply(const Matrix& weight, std::span<const Piece> pieces, int rows) = 0;

 private:
  void run_bank(const MxExpertsArgs& args, const ExpertBank& bank, Tensor x,
                std::span<const int32_t> ends, const float* weights, Tensor y);
};

}  // namespace plait
