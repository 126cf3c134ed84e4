// A back end that times each op of another, and counts the bytes and arithmetic behind it.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "trace/forwarding_backend.h"
#include "trace/head_start.h"
#include "trace/op_cost.h"
#include "trace/time/op_clock.h"

namespace plait {

struct OpProfile {
  std::string label;
  Activity activity = Activity::kKernels;
  std::string_view part;  // From Backend::begin_phase, or empty.
  int64_t calls = 0;
  double seconds = 0;
  Cost cost;
};

// Over every call of a mixture of experts.
struct ExpertUse {
  int64_t calls = 0;
  int experts = 0;
  double distinct = 0;  // Summed over the calls.
  double uniform = 0;   // The same, had every row chosen at random.
  int fewest = std::numeric_limits<int>::max();
};

// Sums over the steps of one kind.
struct PhaseProfile {
  int steps = 0;
  int64_t rows = 0;
  int64_t context_tokens = 0;  // The lengths of the sequences.
  std::vector<OpProfile> ops;  // In order of first call.
  ExpertUse experts;

  OpProfile total() const;
  // The sum for each part, with that as its label.
  std::vector<OpProfile> parts() const;
  double seconds_of(Activity activity) const;
};

struct Profile {
  PhaseProfile prefill;  // Steps with any prompt rows.
  PhaseProfile decode;
};

// Each op runs between two events, so it overlaps no other, and steps cannot be captured.
class Profiler final : public ForwardingBackend {
 public:
  // Only the steps that `wanted` accepts are counted.
  Profiler(Backend& inner, std::function<bool(const StepShape&)> wanted);

  // Waits for the last step.
  const Profile& finish();

  void begin_phase(std::string_view name) override { part_ = name; }
  void begin_step(const BeginStepArgs& args) override;
  void adopt_step(const AdoptStepArgs& args) override;
  void embed(const EmbedArgs& args) override { time(args, &Backend::embed); }
  void gather_rows(const GatherRowsArgs& args) override { time(args, &Backend::gather_rows); }
  void rms_norm(const RmsNormArgs& args) override { time(args, &Backend::rms_norm); }
  void linear(const LinearArgs& args) override { time(args, &Backend::linear); }
  void attention(const AttentionArgs& args) override;
  void gated_delta(const GatedDeltaArgs& args) override { time(args, &Backend::gated_delta); }
  void route(const RouteArgs& args) override { time(args, &Backend::route); }
  void experts(const ExpertsArgs& args) override;
  void steer(const SteerArgs& args) override { time(args, &Backend::steer); }
  void sample(const SampleArgs& args) override { time(args, &Backend::sample); }
  void filter(const FilterArgs& args) override { time(args, &Backend::filter); }
  void score(const ScoreArgs& args) override { time(args, &Backend::score); }
  void norm_linear(const NormLinearArgs& args) override { time(args, &Backend::norm_linear); }
  void mlp(const MlpArgs& args) override { time(args, &Backend::mlp); }
  void moe(const MoeArgs& args) override;
  void mx_norm(const MxNormArgs& args) override { time(args, &Backend::mx_norm); }
  void mx_linear(const MxLinearArgs& args) override { time(args, &Backend::mx_linear); }
  void mix_streams(const MixStreamsArgs& args) override { time(args, &Backend::mix_streams); }
  void gate_streams(const GateStreamsArgs& args) override { time(args, &Backend::gate_streams); }
  void pool_groups(const PoolGroupsArgs& args) override { time(args, &Backend::pool_groups); }
  void store_entries(const StoreEntriesArgs& args) override { time(args, &Backend::store_entries); }
  void turn_queries(const TurnQueriesArgs& args) override { time(args, &Backend::turn_queries); }
  void stage_ngrams(const StageNgramsArgs& args) override { time(args, &Backend::stage_ngrams); }
  void take_ngrams(const TakeNgramsArgs& args) override { time(args, &Backend::take_ngrams); }
  void list_best(const ListBestArgs& args) override { time(args, &Backend::list_best); }
  void spread_best(const SpreadBestArgs& args) override { time(args, &Backend::spread_best); }
  void merge_choices(const MergeChoicesArgs& args) override { time(args, &Backend::merge_choices); }
  void all_reduce(const AllReduceArgs& args) override { time(args, &Backend::all_reduce); }
  void all_gather(const AllGatherArgs& args) override { time(args, &Backend::all_gather); }
  void combine(const CombineArgs& args) override { time(args, &Backend::combine); }
  void hand_over(const HandOverArgs& args) override { time(args, &Backend::hand_over); }
  void partial_attention(const PartialAttentionArgs& args) override;
  void mx_experts(const MxExpertsArgs& args) override;
  void score_entries(const ScoreEntriesArgs& args) override;
  void choose_entries(const ChooseEntriesArgs& args) override;
  void sparse_attention(const SparseAttentionArgs& args) override;

 private:
  // An op of the current step. Its pinned memory serves again in the next.
  struct Call {
    OpCost op;
    std::string_view part;
    trace::Interval interval;
    ExpertBank routed;  // Null unless the op chose experts.
    int experts = 0;    // On all ranks.
    Tensor ids;         // In `pinned`.
    Buffer pinned;
    size_t pinned_bytes = 0;
  };

  template <typename Args>
  void time(const Args& args, void (Backend::*op)(const Args&)) {
    time([&] { return cost_of(args); }, [&] { (inner_.*op)(args); });
  }
  void time(const std::function<OpCost()>& cost, const std::function<void()>& op);
  void open_step(const Batch& batch, const char* label, const std::function<void()>& op);
  std::vector<SeqInfo> seqs_of(const Batch& batch) const;
  void fetch_choices(const Tensor& ids, const ExpertBank& routed, int experts);
  void count_experts(Call& call);
  void add_up_step();

  std::function<bool(const StepShape&)> wanted_;
  HeadStart head_start_;
  trace::OpClock clock_;
  Profile profile_;
  PhaseProfile* phase_ = nullptr;  // Null while steps are only passed on.
  std::string_view part_;
  std::vector<SeqInfo> seqs_;
  std::vector<Call> calls_;
  size_t calls_used_ = 0;
};

}  // namespace plait
