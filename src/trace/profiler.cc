#include "trace/profiler.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace plait {

namespace {

void add(OpProfile& sum, const OpProfile& op) {
  sum.calls += op.calls;
  sum.seconds += op.seconds;
  sum.cost += op.cost;
}

// Adds to the entry with its label and part, which may be new.
void add(std::vector<OpProfile>& sums, const OpProfile& op) {
  const auto sum = std::ranges::find_if(sums, [&](const OpProfile& known) {
    return known.label == op.label && known.part == op.part;
  });
  sum == sums.end() ? sums.push_back(op) : add(*sum, op);
}

}  // namespace

OpProfile PhaseProfile::total() const {
  OpProfile sum{.label = "all ops"};
  for (const OpProfile& op : ops) add(sum, op);
  return sum;
}

std::vector<OpProfile> PhaseProfile::parts() const {
  std::vector<OpProfile> sums;
  for (OpProfile op : ops) {
    op.label = std::exchange(op.part, {});
    if (!op.label.empty()) add(sums, op);
  }
  return sums;
}

double PhaseProfile::seconds_of(Activity activity) const {
  double seconds = 0;
  for (const OpProfile& op : ops) seconds += op.activity == activity ? op.seconds : 0;
  return seconds;
}

Profiler::Profiler(Backend& inner, std::function<bool(const StepShape&)> wanted)
    : ForwardingBackend(inner),
      wanted_(std::move(wanted)),
      head_start_(inner.device()),
      clock_(inner.device()) {}

const Profile& Profiler::finish() {
  add_up_step();
  return profile_;
}

void Profiler::begin_step(const BeginStepArgs& args) {
  open_step(*args.batch, "begin_step", [&] { inner_.begin_step(args); });
}

void Profiler::adopt_step(const AdoptStepArgs& args) {
  open_step(*args.batch, "adopt_step", [&] { inner_.adopt_step(args); });
}

void Profiler::open_step(const Batch& batch, const char* label, const std::function<void()>& op) {
  add_up_step();
  part_ = {};
  if (!scratch().measuring() && wanted_(batch.shape)) {
    phase_ = batch.prompts.empty() ? &profile_.decode : &profile_.prefill;
    head_start_.give();
  }
  time([&] { return OpCost{.label = label}; }, op);
  if (phase_ == nullptr) return;

  // Only the device knows how long generating sequences are.
  seqs_.resize(batch.shape.seqs);
  device().copy(seqs_.data(), batch.seqs, seqs_.size() * sizeof(SeqInfo));
  device().synchronize();
  phase_->steps += 1;
  phase_->rows += batch.shape.rows;
  for (const SeqInfo& seq : seqs_) phase_->context_tokens += seq.start + seq.rows;
  head_start_.give();
}

void Profiler::attention(const AttentionArgs& args) {
  time([&] { return cost_of(args, seqs_); }, [&] { inner_.attention(args); });
}

void Profiler::partial_attention(const PartialAttentionArgs& args) {
  time([&] { return cost_of(args, seqs_); }, [&] { inner_.partial_attention(args); });
}

void Profiler::experts(const ExpertsArgs& args) {
  time(args, &Backend::experts);
  fetch_choices(args.ids, args.routed, args.routed.held().count);
}

void Profiler::moe(const MoeArgs& args) {
  time(args, &Backend::moe);
  fetch_choices(args.ids, args.routed, args.routing.experts);
}

void Profiler::mx_experts(const MxExpertsArgs& args) {
  time(args, &Backend::mx_experts);
  fetch_choices(args.ids, args.routed, args.logits.cols);
}

void Profiler::score_entries(const ScoreEntriesArgs& args) {
  time([&] { return cost_of(args, seqs_of(*args.eligible.batch)); },
       [&] { inner_.score_entries(args); });
}

void Profiler::choose_entries(const ChooseEntriesArgs& args) {
  time([&] { return cost_of(args, seqs_of(*args.eligible.batch)); },
       [&] { inner_.choose_entries(args); });
}

void Profiler::sparse_attention(const SparseAttentionArgs& args) {
  time([&] { return cost_of(args, seqs_of(*args.batch)); }, [&] { inner_.sparse_attention(args); });
}

// Of the step's batch, or of one that was narrowed from it. In a pipeline, an earlier step may end.
std::vector<SeqInfo> Profiler::seqs_of(const Batch& batch) const {
  std::vector<SeqInfo> seqs = seqs_;
  seqs.resize(batch.shape.generating_seqs);
  seqs.insert(seqs.end(), batch.prompts.begin(), batch.prompts.end());
  return seqs;
}

void Profiler::time(const std::function<OpCost()>& cost, const std::function<void()>& op) {
  if (phase_ == nullptr) {
    op();
    return;
  }
  if (calls_used_ == calls_.size()) calls_.emplace_back();
  Call& call = calls_[calls_used_++];
  call.op = cost();
  call.part = part_;
  call.routed = {};
  call.interval = clock_.time(op);
}

void Profiler::fetch_choices(const Tensor& ids, const ExpertBank& routed, int experts) {
  if (phase_ == nullptr) return;
  Call& call = calls_[calls_used_ - 1];
  const size_t bytes = ((ids.rows - 1) * ids.stride + ids.cols) * sizeof(int32_t);
  if (bytes > call.pinned_bytes) {
    call.pinned = device().allocate_pinned(bytes);
    call.pinned_bytes = bytes;
  }
  device().copy(call.pinned.get(), ids.data, bytes);
  call.routed = routed;
  call.experts = experts;
  call.ids = ids;
  call.ids.data = call.pinned.get();
}

void Profiler::count_experts(Call& call) {
  const ExpertRange held = call.routed.held();
  const int experts = held.count;
  std::vector<bool> chosen(experts);
  for (int row = 0; row < call.ids.rows; ++row) {
    for (const int32_t id : std::span(call.ids.row<int32_t>(row), call.ids.cols)) {
      if (held.holds(id)) chosen[id - held.first] = true;
    }
  }
  const auto distinct = static_cast<int>(std::count(chosen.begin(), chosen.end(), true));
  const double missed_by_a_row = 1 - static_cast<double>(call.ids.cols) / call.experts;
  ExpertUse& use = phase_->experts;
  use.calls += 1;
  use.experts = experts;
  use.distinct += distinct;
  use.uniform += experts * (1 - std::pow(missed_by_a_row, call.ids.rows));
  use.fewest = std::min(use.fewest, distinct);
  call.op.cost.weight_bytes += distinct * bytes_per_expert(call.routed);
}

void Profiler::add_up_step() {
  if (phase_ == nullptr) return;
  device().synchronize();
  for (Call& call : std::span(calls_).first(std::exchange(calls_used_, 0))) {
    if (call.routed.gate_up != nullptr) count_experts(call);
    add(phase_->ops, {call.op.label, call.op.activity, call.part, 1,
                      std::exchange(call.interval, {}).seconds(), call.op.cost});
  }
  phase_ = nullptr;
}

}  // namespace plait
