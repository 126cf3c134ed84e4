#include "runner/runner.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/error.h"
#include "base/log.h"

namespace plait {
namespace {

template <typename T>
T* data_of(const Buffer& buffer) {
  return static_cast<T*>(buffer.get());
}

}  // namespace

std::vector<int> graph_sizes(int max_seqs) {
  std::vector<int> sizes;
  for (int size = 1; size < max_seqs;) {
    sizes.push_back(size);
    size += std::max(1, static_cast<int>(std::bit_floor(static_cast<unsigned>(size))) / 2);
  }
  sizes.push_back(max_seqs);
  return sizes;
}

Runner::Runner(Backend& backend, const Model& model, const RunnerOptions& options)
    : device_(backend.device()),
      options_(options),
      block_bytes_(model.state_layout().block_bytes()) {
  const StepLimits& limits = options.limits;
  backend.scratch().reserve(device_, options.scratch_bytes);
  arena_ = device_.allocate(options.blocks * block_bytes_);
  pass_ = std::make_unique<StepPass>(backend, model, limits, arena_.get(), options.logprobs_mode);
  const size_t seqs = limits.seqs;
  const int mask_words = ceil_div(model.info().vocabulary, 32);
  steering_memory_ = {device_.allocate_pinned(seqs * sizeof(Steering)),
                      device_.allocate_pinned(seqs * kMaxBiases * sizeof(TokenBias)),
                      device_.allocate_pinned(seqs * mask_words * sizeof(uint32_t))};
  steering_ = {data_of<Steering>(steering_memory_[0]), data_of<TokenBias>(steering_memory_[1]),
               data_of<uint32_t>(steering_memory_[2]), mask_words};
  for (RingPlace& place : ring_) {
    place.descriptor = device_.allocate_pinned(limits.descriptor_bytes());
    place.tokens = device_.allocate_pinned(limits.seqs * sizeof(int32_t));
    place.sample_scores = device_.allocate_pinned(limits.seqs * sizeof(TokenScore));
    place.prompt_scores = device_.allocate_pinned(limits.rows * sizeof(TokenScore));
    if (options.pooling)
      place.hidden = device_.allocate_pinned(sizeof(uint16_t) * limits.rows * model.info().hidden);
  }
  for (StepEvents& events : events_) events = {device_.make_event(), device_.make_event()};
  if (options.graphs) capture_graphs();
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
    DecodeGraphs graphs{.seqs = seqs};
    const StepView step = decode_step(seqs);
    graphs.to_logits = device_.capture([this, step] { pass_->forward(step); });
    if (!graphs.to_logits) return;
    // A graph's first replay is slow. Each runs while the next is being captured.
    graphs.to_logits->replay();
    for (size_t place = 0; place < ring_.size(); ++place) {
      graphs.by_place[place] =
          device_.capture([this, step, tokens = data_of<int32_t>(ring_[place].tokens)] {
            pass_->forward(step);
            pass_->draw(step, tokens);
          });
      graphs.by_place[place]->replay();
    }
    graphs_.push_back(std::move(graphs));
  }
  device_.synchronize();
}

const Runner::DecodeGraphs* Runner::graphs_for(const StepShape& shape) const {
  if (shape.generating_seqs != shape.rows || shape.samples != shape.rows) return nullptr;
  const auto found = std::find_if(graphs_.begin(), graphs_.end(), [&](const DecodeGraphs& graphs) {
    return graphs.seqs >= shape.seqs;
  });
  return found == graphs_.end() ? nullptr : &*found;
}

void Runner::launch(const StepPlan& plan) {
  PLAIT_CHECK(can_launch());
  const size_t index = launched_ % ring_.size();
  RingPlace& place = ring_[index];
  place.shape = plan.descriptor.shape();
  PLAIT_CHECK(place.shape.rows <= options_.limits.rows && place.shape.seqs <= options_.limits.seqs);

  send_descriptor(plan.descriptor);
  if (options_.timed) events_of(launched_).start->record();
  if (!plan.copies.empty()) device_.copy_blocks({arena(), arena(), block_bytes_, plan.copies});
  const DecodeGraphs* graphs = graphs_for(place.shape);
  const StepView step =
      graphs ? decode_step(graphs->seqs)
             : StepView{place.shape, plan.descriptor.prompts(), plan.descriptor.snapshots()};
  if (graphs) {
    (plan.steered ? graphs->to_logits : graphs->by_place[index])->replay();
  } else {
    pass_->forward(step, plan.members, place.hidden.get());
    if (!plan.steered) pass_->draw(step, data_of<int32_t>(place.tokens));
  }
  ++launched_;
  if (plan.steered) {
    unfinished_ = step;
    return;
  }
  // Outside the graphs, so that steps in which nobody wants logprobs pay nothing for them.
  if (plan.scores_samples) pass_->score_draws(step);
  end_step(plan);
}

void Runner::finish(const StepPlan& plan) {
  PLAIT_CHECK(unfinished_ && steps_in_flight() == 1);
  const RingPlace& place = ring_[retired_ % ring_.size()];
  pass_->steer_and_draw(*unfinished_, steering_, data_of<int32_t>(place.tokens),
                        plan.scores_samples);
  unfinished_.reset();
  end_step(plan);
}

void Runner::send_descriptor(const StepWriter& descriptor) {
  RingPlace& place = ring_[launched_ % ring_.size()];
  const RingPlace& previous = ring_[(launched_ + ring_.size() - 1) % ring_.size()];
  const size_t bytes =
      descriptor.write({data_of<std::byte>(place.descriptor), options_.limits.descriptor_bytes()});
  place.descriptor_bytes = bytes;
  const bool already_there =
      bytes == previous.descriptor_bytes &&
      std::memcmp(place.descriptor.get(), previous.descriptor.get(), bytes) == 0;
  if (!already_there) device_.copy(pass_->descriptor(), place.descriptor.get(), bytes);
}

void Runner::end_step(const StepPlan& plan) {
  const RingPlace& place = ring_[(launched_ - 1) % ring_.size()];
  if (plan.scores_samples) {
    device_.copy(place.sample_scores.get(), pass_->sample_scores(),
                 place.shape.samples * sizeof(TokenScore));
  }
  for (const StepMember& member : plan.members) {
    const auto [first, count] = member.scored;
    if (count == 0) continue;
    device_.copy(data_of<TokenScore>(place.prompt_scores) + first, pass_->prompt_scores() + first,
                 count * sizeof(TokenScore));
  }
  events_of(launched_ - 1).end->record();
}

StepResults Runner::retire() {
  PLAIT_CHECK(steps_in_flight() > (awaits_steering() ? 1 : 0));
  const RingPlace& place = ring_[retired_ % ring_.size()];
  const StepEvents& events = events_of(retired_);
  events.end->wait();
  const size_t samples = place.shape.samples;
  const size_t rows = place.shape.rows;
  StepResults results{.tokens = {data_of<int32_t>(place.tokens), samples},
                      .sample_scores = {data_of<TokenScore>(place.sample_scores), samples},
                      .prompt_scores = {data_of<TokenScore>(place.prompt_scores), rows},
                      .hidden = data_of<uint16_t>(place.hidden)};
  if (options_.timed) {
    results.seconds = events.end->seconds_since(*events.start);
    if (retired_ > 0)
      results.gap_seconds = events.start->seconds_since(*events_of(retired_ - 1).end);
  }
  ++retired_;
  return results;
}

}  // namespace plait
