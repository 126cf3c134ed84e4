#include "runner/runner.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/log.h"

namespace plait {
namespace {

template <typename T>
T* data_of(const Buffer& buffer) {
  return static_cast<T*>(buffer.get());
}

// On a CPU every row costs, and the drafts are known by now. So those that the drafter left empty
// at the end of a step need not run.
void drop_empty_rows(StepShape& shape, const StepMember& last,
                     std::span<const DraftOutcome> outcomes) {
  if (last.drafts == 0) return;
  for (int* count : {&shape.rows, &shape.generating_rows, &shape.samples, &shape.draft_rows}) {
    *count -= last.drafts - outcomes.back().count;
  }
}

}  // namespace

StepOutputs Runner::RingPlace::outputs() const {
  return {data_of<int32_t>(tokens), data_of<DraftOutcome>(outcomes)};
}

std::span<const DraftOutcome> Runner::RingPlace::draft_outcomes() const {
  return {outputs().outcomes, static_cast<size_t>(shape().depth > 0 ? shape().generating_seqs : 0)};
}

Runner::Runner(Backend& backend, const Model& model, const RunnerOptions& options)
    : device_(backend.device()),
      watchers_(backend.watchers()),
      options_(options),
      shard_(model.info().shard),
      flight_(options.limits.stages, device_.is_host()),
      block_bytes_(model.state_layout().block_bytes()),
      ring_(flight_.places()),
      events_(flight_.places() + 1) {
  const StepLimits& limits = options.limits;
  backend.scratch().reserve(device_, options.scratch_bytes);
  arena_ = device_.allocate(options.blocks * block_bytes_);
  pass_ = std::make_unique<StepPass>(backend, model, limits, arena_.get(), options.logprobs_mode);
  const size_t samples = limits.samples();
  const int mask_words = ceil_div(model.info().vocabulary, 32);
  steering_memory_ = {device_.allocate_pinned(samples * sizeof(Steering)),
                      device_.allocate_pinned(samples * kMaxBiases * sizeof(TokenBias)),
                      device_.allocate_pinned(samples * mask_words * sizeof(uint32_t))};
  steering_ = {data_of<Steering>(steering_memory_[0]), data_of<TokenBias>(steering_memory_[1]),
               data_of<uint32_t>(steering_memory_[2]), mask_words};
  for (RingPlace& place : ring_) {
    place.descriptor = device_.allocate_pinned(limits.descriptor_bytes());
    place.tokens = device_.allocate_pinned(samples * sizeof(int32_t));
    place.outcomes = device_.allocate_pinned(limits.seqs * sizeof(DraftOutcome));
    place.sample_scores = device_.allocate_pinned(samples * sizeof(TokenScore));
    place.prompt_scores = device_.allocate_pinned(limits.rows * sizeof(TokenScore));
    place.drafted = device_.make_event();
    if (options.pooling)
      place.hidden = device_.allocate_pinned(sizeof(uint16_t) * limits.rows * model.info().hidden);
  }
  for (StepEvents& events : events_) events = {device_.make_event(), device_.make_event()};
  if (options.graphs && !device_.is_host()) capture_graphs();
}

Runner::~Runner() {
  // Steps still in flight write to memory that is about to be freed.
  try {
    device_.synchronize();
  } catch (const DeviceError& error) {
    log_debug("The device had failed before shutdown: {}", error.what());
  }
}

void Runner::capture_graphs() {
  // With no entries, every row is padding.
  device_.fill(pass_->descriptor(), 0, sizeof(StepHeader));
  for (const int seqs : graph_sizes(options_.limits.seqs)) {
    for (const int depth : draft_depths(options_.limits.drafts)) {
      if (options_.limits.allows(seqs, depth) && !capture(decode_step(seqs, depth))) return;
    }
  }
  device_.synchronize();
}

// False on a device without graphs. A graph's first replay is slow, so each runs while the next is
// being captured.
bool Runner::capture(StepView step) {
  const auto record = [&](const std::function<void()>& work) {
    std::unique_ptr<Graph> graph = device_.capture(work);
    if (graph) graph->replay();
    return graph;
  };
  DecodeGraphs all{step.shape, std::vector<PlaceGraphs>(ring_.size())};
  for (PlaceGraphs& graphs : all.by_place) {
    const StepOutputs outputs = ring_[step.place].outputs();
    if (pipelined()) {
      if (!shard_.first_stage()) pass_->begin(step, nullptr);  // No parcel has come yet.
      graphs.stage = record([this, step, outputs] {
        if (shard_.first_stage()) pass_->begin(step, outputs.outcomes);
        pass_->run_stage(step);
      });
    }
    if (shard_.first_stage()) {
      step.best_logits = true;
      graphs.to_draws = record([this, step, outputs] {
        if (!pipelined()) pass_->begin(step, outputs.outcomes);
        pass_->forward(step);
        pass_->draw(step, outputs);
      });
      step.best_logits = false;
      // A watcher may keep a step's events with its graphs.
      const bool shares = !pipelined() && step.place > 0 && watchers_.empty();
      graphs.to_logits = shares ? all.by_place[0].to_logits : record([this, step] {
        if (!pipelined() && step.shape.depth == 0) pass_->begin(step, nullptr);
        pass_->forward(step);
      });
    }
    if (!graphs.stage && !graphs.to_draws) return false;
    ++step.place;
  }
  graphs_.push_back(std::move(all));
  return true;
}

const Runner::DecodeGraphs* Runner::graphs_for(const StepShape& shape) const {
  if (shape.generating_rows != shape.rows || shape.samples != shape.rows) return nullptr;
  const auto found = std::ranges::find_if(graphs_, [&](const DecodeGraphs& graphs) {
    return graphs.shape.seqs >= shape.seqs && graphs.shape.depth >= shape.depth;
  });
  return found == graphs_.end() ? nullptr : &*found;
}

bool Runner::draws_in_graph(const StepPlan& plan) const {
  return !plan.steered && !(plan.needs_all_logits && shard_.tensor.size > 1);
}

void Runner::turn(const StepPlan* plan) {
  const trace::HostSpan span("launch");
  if (plan != nullptr) admit(*plan);
  flight_.turn(plan != nullptr, plan != nullptr && plan->steered);
  const int stage = shard_.pipeline.rank;
  const std::optional<uint64_t> own = flight_.at(stage);
  // The step of the stage before, which for the first is the last.
  const std::optional<uint64_t> next =
      flight_.at((stage + flight_.stages() - 1) % flight_.stages());
  attend(own ? own : next);
  if (own) start_step(*own);
  if (pipelined()) {
    pass_->hand_over(own ? &place_of(*own).step : nullptr, next ? &place_of(*next).step : nullptr);
  }
  attend(stage == 0 ? next : std::nullopt);
  if (stage > 0 && own) events_of(*own).end->record();
  if (stage == 0 && next) run_to_end(*next);
}

std::span<Watcher* const> Runner::watchers_of(uint64_t step) {
  return std::span(watchers_).first(place_of(step).plan->watch.reports ? watchers_.size() : 0);
}

void Runner::attend(std::optional<uint64_t> step) {
  if (step && watchers_of(*step).empty()) step.reset();
  for (Watcher* watcher : watchers_) watcher->attend(step);
}

void Runner::admit(const StepPlan& plan) {
  PLAIT_CHECK(flight_.can_launch());
  const int index = flight_.place_of(flight_.launched());
  const StepWriter& written = plan.descriptor;
  const StepShape& shape = written.shape();
  PLAIT_CHECK(shape.rows <= options_.limits.rows && shape.seqs <= options_.limits.seqs);
  const DecodeGraphs* graphs = graphs_for(shape);
  RingPlace& place = ring_[index];
  place.plan = &plan;
  place.graphs = graphs ? &graphs->by_place[index] : nullptr;
  place.step = graphs ? StepView{graphs->shape}
                      : StepView{shape, written.prompts(), written.snapshots(), written.histories(),
                                 written.reached()};
  place.step.place = index;
  place.step.best_logits = !plan.needs_all_logits;
  for (Watcher* watcher : watchers_of(flight_.launched())) {
    watcher->admit({flight_.launched(), &plan, graphs ? std::optional(graphs->shape) : std::nullopt,
                    device_.is_host() || flight_.in_flight() == 0});
  }
}

// All that comes before the hand-over.
void Runner::start_step(uint64_t number) {
  RingPlace& place = place_of(number);
  const StepPlan& plan = *place.plan;
  send_descriptor(number);
  if (options_.timed) events_of(number).start->record();
  if (!plan.copies.empty()) device_.copy_blocks({arena(), arena(), block_bytes_, plan.copies});
  if (pipelined() && place.graphs) {
    place.graphs->stage->replay();
  } else if (shard_.first_stage() &&
             (!place.graphs || (!draws_in_graph(plan) && place.step.shape.depth > 0))) {
    pass_->begin(place.step, place.outputs().outcomes);
  }
  if (plan.steered) place.drafted->record();
  if (pipelined() && !place.graphs) pass_->run_stage(place.step);
  if (!pipelined() && device_.is_host())
    drop_empty_rows(place.step.shape, plan.members.back(), place.draft_outcomes());
}

void Runner::run_to_end(uint64_t number) {
  const RingPlace& place = place_of(number);
  const StepPlan& plan = *place.plan;
  if (place.graphs && draws_in_graph(plan)) {
    place.graphs->to_draws->replay();
  } else {
    place.graphs ? place.graphs->to_logits->replay()
                 : pass_->forward(place.step, plan.members, place.hidden.get());
    if (plan.steered) return attend(std::nullopt);
    pass_->draw(place.step, place.outputs());
  }
  // Outside the graphs, so that steps in which nobody wants logprobs pay nothing for them.
  if (plan.scores_samples) pass_->score_draws(place.step);
  end_step(number);
}

std::span<const DraftOutcome> Runner::await_drafts() const {
  const RingPlace& place = ring_[flight_.place_of(flight_.retired())];
  if (!place.draft_outcomes().empty()) place.drafted->wait();
  return place.draft_outcomes();
}

void Runner::finish() {
  flight_.finish();
  if (!shard_.first_stage()) return;
  const trace::HostSpan span("launch");
  const RingPlace& place = place_of(flight_.retired());
  for (Watcher* watcher : watchers_of(flight_.retired()))
    watcher->steer(flight_.retired(), steering_);
  attend(flight_.retired());
  pass_->steer_and_draw(place.step, steering_, place.outputs(), place.plan->scores_samples);
  end_step(flight_.retired());
}

void Runner::send_descriptor(uint64_t number) {
  RingPlace& place = place_of(number);
  const RingPlace& previous = place_of(number + ring_.size() - 1);
  const size_t bytes = place.plan->descriptor.write(
      {data_of<std::byte>(place.descriptor), options_.limits.descriptor_bytes()});
  place.descriptor_bytes = bytes;
  const bool already_there =
      bytes == previous.descriptor_bytes &&
      std::memcmp(place.descriptor.get(), previous.descriptor.get(), bytes) == 0;
  if (!already_there) device_.copy(pass_->descriptor(), place.descriptor.get(), bytes);
}

void Runner::end_step(uint64_t number) {
  const RingPlace& place = place_of(number);
  if (place.plan->scores_samples) {
    device_.copy(place.sample_scores.get(), pass_->sample_scores(),
                 place.shape().samples * sizeof(TokenScore));
  }
  for (const StepMember& member : place.plan->members) {
    const auto [first, count] = member.scored;
    if (count == 0) continue;
    device_.copy(data_of<TokenScore>(place.prompt_scores) + first, pass_->prompt_scores() + first,
                 count * sizeof(TokenScore));
  }
  attend(std::nullopt);
  events_of(number).end->record();
}

StepResults Runner::retire(StepReport& report) {
  const uint64_t number = flight_.retired();
  flight_.retire();
  const RingPlace& place = place_of(number);
  const StepEvents& events = events_of(number);
  {
    const trace::HostSpan span("wait");
    events.end->wait();
  }
  const size_t samples = place.shape().samples;
  const size_t rows = place.shape().rows;
  StepResults results{.tokens = {data_of<int32_t>(place.tokens), samples},
                      .outcomes = place.draft_outcomes(),
                      .sample_scores = {data_of<TokenScore>(place.sample_scores), samples},
                      .prompt_scores = {data_of<TokenScore>(place.prompt_scores), rows},
                      .hidden = data_of<uint16_t>(place.hidden)};
  if (options_.timed) {
    results.seconds = events.end->seconds_since(*events.start);
    if (number > 0) results.gap_seconds = events.start->seconds_since(*events_of(number - 1).end);
  }
  for (Watcher* watcher : watchers_of(number)) {
    const trace::HostSpan span("report");
    watcher->retire(number, {results.tokens, results.outcomes}, report);
  }
  return results;
}

}  // namespace plait
