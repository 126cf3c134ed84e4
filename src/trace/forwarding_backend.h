// The bases of back ends that wrap another. Fused ops stay fused, so that what is watched is what
// normally runs.
#pragma once

#include "ops/backend.h"

namespace plait {

template <typename Args>
using Op = void (Backend::*)(const Args&);

// Hands every op to Self::intercept(name, args, op), which has to run it on `inner_`.
template <typename Self>
class InterceptingBackend : public Backend {
 public:
  std::string_view name() const override { return inner_.name(); }
  Device& device() override { return inner_.device(); }
  Scratch& scratch() override { return inner_.scratch(); }
  bool multiplies(const MatrixShape& shape) const override { return inner_.multiplies(shape); }
  Matrix load_matrix(const MatrixSource& source) override { return inner_.load_matrix(source); }
  std::string describe_kernel(const MatrixShape& shape) const override {
    return inner_.describe_kernel(shape);
  }
  double measure_read_bytes_per_second() override { return inner_.measure_read_bytes_per_second(); }
  void begin_part(const StepPart& part) override { inner_.begin_part(part); }
  void begin_layer(int index) override { inner_.begin_layer(index); }
  void begin_phase(std::string_view name) override { inner_.begin_phase(name); }
  std::vector<Watcher*> watchers() override { return inner_.watchers(); }

  void begin_step(const BeginStepArgs& args) override {
    pass("begin_step", args, &Backend::begin_step);
  }
  void narrow_step(const NarrowStepArgs& args) override {
    pass("narrow_step", args, &Backend::narrow_step);
  }
  void embed(const EmbedArgs& args) override { pass("embed", args, &Backend::embed); }
  void gather_rows(const GatherRowsArgs& args) override {
    pass("gather_rows", args, &Backend::gather_rows);
  }
  void rms_norm(const RmsNormArgs& args) override { pass("rms_norm", args, &Backend::rms_norm); }
  void linear(const LinearArgs& args) override { pass("linear", args, &Backend::linear); }
  void attention(const AttentionArgs& args) override {
    pass("attention", args, &Backend::attention);
  }
  void gated_delta(const GatedDeltaArgs& args) override {
    pass("gated_delta", args, &Backend::gated_delta);
  }
  void route(const RouteArgs& args) override { pass("route", args, &Backend::route); }
  void experts(const ExpertsArgs& args) override { pass("experts", args, &Backend::experts); }
  void steer(const SteerArgs& args) override { pass("steer", args, &Backend::steer); }
  void sample(const SampleArgs& args) override { pass("sample", args, &Backend::sample); }
  void filter(const FilterArgs& args) override { pass("filter", args, &Backend::filter); }
  void score(const ScoreArgs& args) override { pass("score", args, &Backend::score); }
  void begin_drafts(const BeginDraftsArgs& args) override {
    pass("begin_drafts", args, &Backend::begin_drafts);
  }
  void take_drafts(const TakeDraftsArgs& args) override {
    pass("take_drafts", args, &Backend::take_drafts);
  }
  void accept(const AcceptArgs& args) override { pass("accept", args, &Backend::accept); }
  void look_up(const LookUpArgs& args) override { pass("look_up", args, &Backend::look_up); }
  void shift_rows(const ShiftRowsArgs& args) override {
    pass("shift_rows", args, &Backend::shift_rows);
  }
  void block_conv(const BlockConvArgs& args) override {
    pass("block_conv", args, &Backend::block_conv);
  }
  void spread_logits(const SpreadLogitsArgs& args) override {
    pass("spread_logits", args, &Backend::spread_logits);
  }
  void select_drafts(const SelectDraftsArgs& args) override {
    pass("select_drafts", args, &Backend::select_drafts);
  }
  void add_logits(const AddLogitsArgs& args) override {
    pass("add_logits", args, &Backend::add_logits);
  }
  void mx_norm(const MxNormArgs& args) override { pass("mx_norm", args, &Backend::mx_norm); }
  void mx_linear(const MxLinearArgs& args) override {
    pass("mx_linear", args, &Backend::mx_linear);
  }
  void mx_experts(const MxExpertsArgs& args) override {
    pass("mx_experts", args, &Backend::mx_experts);
  }
  void mix_streams(const MixStreamsArgs& args) override {
    pass("mix_streams", args, &Backend::mix_streams);
  }
  void gate_streams(const GateStreamsArgs& args) override {
    pass("gate_streams", args, &Backend::gate_streams);
  }
  void pool_groups(const PoolGroupsArgs& args) override {
    pass("pool_groups", args, &Backend::pool_groups);
  }
  void store_entries(const StoreEntriesArgs& args) override {
    pass("store_entries", args, &Backend::store_entries);
  }
  void turn_queries(const TurnQueriesArgs& args) override {
    pass("turn_queries", args, &Backend::turn_queries);
  }
  void score_entries(const ScoreEntriesArgs& args) override {
    pass("score_entries", args, &Backend::score_entries);
  }
  void choose_entries(const ChooseEntriesArgs& args) override {
    pass("choose_entries", args, &Backend::choose_entries);
  }
  void sparse_attention(const SparseAttentionArgs& args) override {
    pass("sparse_attention", args, &Backend::sparse_attention);
  }
  void stage_ngrams(const StageNgramsArgs& args) override {
    pass("stage_ngrams", args, &Backend::stage_ngrams);
  }
  void take_ngrams(const TakeNgramsArgs& args) override {
    pass("take_ngrams", args, &Backend::take_ngrams);
  }
  void adopt_step(const AdoptStepArgs& args) override {
    pass("adopt_step", args, &Backend::adopt_step);
  }
  void copy_stack(const CopyStackArgs& args) override {
    pass("copy_stack", args, &Backend::copy_stack);
  }
  void sum_stack(const SumStackArgs& args) override {
    pass("sum_stack", args, &Backend::sum_stack);
  }
  void merge_stack(const MergeStackArgs& args) override {
    pass("merge_stack", args, &Backend::merge_stack);
  }
  void list_best(const ListBestArgs& args) override {
    pass("list_best", args, &Backend::list_best);
  }
  void spread_best(const SpreadBestArgs& args) override {
    pass("spread_best", args, &Backend::spread_best);
  }
  void merge_choices(const MergeChoicesArgs& args) override {
    pass("merge_choices", args, &Backend::merge_choices);
  }
  void partial_attention(const PartialAttentionArgs& args) override {
    pass("partial_attention", args, &Backend::partial_attention);
  }
  void all_reduce(const AllReduceArgs& args) override {
    pass("all_reduce", args, &Backend::all_reduce);
  }
  void all_gather(const AllGatherArgs& args) override {
    pass("all_gather", args, &Backend::all_gather);
  }
  void combine(const CombineArgs& args) override { pass("combine", args, &Backend::combine); }
  void hand_over(const HandOverArgs& args) override {
    pass("hand_over", args, &Backend::hand_over);
  }
  void norm_linear(const NormLinearArgs& args) override {
    pass("norm_linear", args, &Backend::norm_linear);
  }
  void mlp(const MlpArgs& args) override { pass("mlp", args, &Backend::mlp); }
  void moe(const MoeArgs& args) override { pass("moe", args, &Backend::moe); }
  void digest(const DigestArgs& args) override { pass("digest", args, &Backend::digest); }

 protected:
  Backend& inner_;

 private:
  friend Self;

  explicit InterceptingBackend(Backend& inner) : inner_(inner) {}

  template <typename Args>
  void pass(const char* name, const Args& args, Op<Args> op) {
    static_cast<Self*>(this)->intercept(name, args, op);
  }
};

// Passes everything on, for a subclass that cares about a few ops.
class ForwardingBackend : public InterceptingBackend<ForwardingBackend> {
 public:
  explicit ForwardingBackend(Backend& inner) : InterceptingBackend(inner) {}

  template <typename Args>
  void intercept(const char* /*name*/, const Args& args, Op<Args> op) {
    (inner_.*op)(args);
  }
};

}  // namespace plait
