#include "trace/values/tracer.h"

#include <algorithm>
#include <utility>

namespace plait::trace {
namespace {

// The head's own ops come before, though they may be in a graph that has counted them long ago.
constexpr int kFirstSamplerIndex = 100;

template <typename T>
Tensor words_of(T* items, int count) {
  // NOLINTNEXTLINE(bugprone-sizeof-expression): T may be one word.
  return Tensor::dense(items, DType::kI32, count, sizeof(T) / sizeof(int32_t));
}

}  // namespace

Tracer::Tracer(Backend& inner, TraceOptions options, int rank, bool first_of_replica)
    : InterceptingBackend(inner),
      options_(std::move(options)),
      rank_(rank),
      first_of_replica_(first_of_replica),
      log_(inner.device()) {}

std::vector<Watcher*> Tracer::watchers() {
  std::vector<Watcher*> all = inner_.watchers();
  all.push_back(this);
  return all;
}

void Tracer::begin_part(const StepPart& part) {
  inner_.begin_part(part);
  place_ = Place::start_of(part.kind);
  if (part.kind != StepPart::kHead) only_best_ = false;
  if (part.batch != nullptr) view_ = {*part.batch, part.first_row, part.sampled};
  if (part.kind == StepPart::kModel && logging()) keep_view();
}

void Tracer::begin_layer(int index) {
  inner_.begin_layer(index);
  place_ = place_.in_layer(index);
}

void Tracer::before(const SteerArgs& args) {
  keep_logits(args.logits);
  steered_ = true;
}

void Tracer::before(const SampleArgs& args) {
  if (place_.part == StepPart::kHead && !steered_) keep_logits(args.logits);
  steered_ = only_best_ = false;
  if (place_.part != StepPart::kHead || !describes()) return;
  if (!logging() && !scratch().measuring()) return;
  auto scope = scratch().scope();
  const Tensor filtered = scope.take(args.logits.rows, args.logits.cols, DType::kF32);
  inner_.copy_stack({{args.logits}, {filtered}, filtered.cols});
  inner_.filter({args.batch, filtered});
  keep_best(Probe::kProcessedBest, filtered);
}

void Tracer::keep_logits(const Tensor& logits) {
  place_.index = kFirstSamplerIndex;
  if (logging()) probe("logits", {only_best_ ? "best" : "all", {.x = logits}, 0, only_best_});
  ++place_.index;
  if (describes() && (logging() || scratch().measuring())) keep_best(Probe::kRawBest, logits);
}

void Tracer::keep_best(Probe::Kind kind, const Tensor& logits) {
  auto scope = scratch().scope();
  const Tensor lists = scope.take(logits.rows, best_list_words(logits.cols), DType::kI32);
  inner_.list_best({logits, 0, lists});
  if (logging()) keep({kind}, lists);
}

void Tracer::probe(const char* op, const OpOutput& output) {
  const TraceFilter& filter = options_.filter;
  const bool written = options_.writes() && filter.ranks.has(rank_) &&
                       filter.layers.has(place_.layer) && filter.ops.has(op);
  const bool checked = options_.check_finite && place_.part != StepPart::kDrafter;
  DigestArgs args = output.source;
  if ((!written && !checked) || args.x.empty() || args.x.rows == 0) return;
  keep_view();
  Probe probe{.shape = args.x,
              .op = op,
              .tensor = output.name,
              .place = place_,
              .items = args.kind,
              .first_row = view_.first_row + output.first_row,
              .sampled = view_.sampled,
              .masked = output.masked,
              .inexact_rows = view_.inexact_rows};
  probe.shape.cols *= args.units;
  args.out = static_cast<Digest*>(log_.add(probe, args.x.rows * sizeof(Digest)));
  if (args.out != nullptr) inner_.digest(args);
  const bool whole = filter.dumps.lists(op) || std::string_view(output.name) == kExperts;
  probe.kind = Probe::kValues;
  if (written && whole && args.kind == DigestArgs::kRows) keep(probe, args.x);
}

void Tracer::keep(Probe probe, const Tensor& x) {
  if (x.rows == 0) return;
  probe.shape = x;
  const size_t bytes = ((x.rows - 1) * x.stride + x.cols) * size_of(x.dtype);
  if (void* room = log_.add(probe, bytes)) log_.copy(room, x.data, bytes);
}

void Tracer::keep_view() {
  if (std::exchange(view_.logged, true)) return;
  const Batch& batch = view_.batch;
  keep({.kind = Probe::kRows, .place = place_}, words_of(batch.rows, batch.shape.rows));
  keep({Probe::kSeqs}, words_of(batch.seqs, batch.shape.seqs));
  if (view_.sampled) keep({Probe::kSampleRows}, words_of(batch.sample_rows, batch.shape.samples));
}

Tracer::Step* Tracer::find(uint64_t step) {
  const auto found =
      std::ranges::find(steps_, step, [](const Step& known) { return known.watched.number; });
  return found == steps_.end() ? nullptr : &*found;
}

void Tracer::admit(const WatchedStep& step) {
  if (step.number == 0) steps_.clear();  // An earlier engine may have ended with some in flight.
  Step& added = steps_.emplace_back(step);
  if (!describes()) return;
  slots_.apply(step.plan->descriptor);
  if (step.plan->watch.traces()) added.description.emplace(step, slots_, rank_);
}

void Tracer::attend(std::optional<uint64_t> step) {
  Step* known = step ? find(*step) : nullptr;
  const StepWatch* watch = known != nullptr ? &known->watched.plan->watch : nullptr;
  log_.direct(watch != nullptr && (watch->checked || watch->traces()) ? &known->pages : nullptr);
}

void Tracer::steer(uint64_t step, const SteeringTable& table) {
  if (Step* known = find(step); known != nullptr && known->description)
    known->description->add_steering(table);
}

void Tracer::retire(uint64_t step, const StepDraws& draws, StepReport& report) {
  Step& oldest = steps_.front();
  PLAIT_CHECK(oldest.watched.number == step);
  if (oldest.description) report.records += oldest.description->finish(oldest.pages, draws);
  report_ops(oldest.watched, oldest.pages, options_, rank_, report);
  log_.recycle(oldest.pages);
  steps_.pop_front();
}

}  // namespace plait::trace
