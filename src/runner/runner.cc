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
    : device_(backend.device()), options_(options) {
  const StepLimits& limits = options.limits;
  backend.scratch().reserve(device_, options.scratch_bytes);
  arena_ = device_.allocate(options.blocks * model.state_layout().block_bytes());
  pass_ = std::make_unique<StepPass>(backend, model, limits, arena_.get());
  for (RingPlace& place : ring_) {
    place.descriptor = device_.allocate_pinned(limits.descriptor_bytes());
    place.tokens = device_.allocate_pinned(limits.seqs * sizeof(int32_t));
    place.sample_scores = device_.allocate_pinned(limits.seqs * sizeof(TokenScore));
    place.prompt_scores = device_.allocate_pinned(limits.rows * sizeof(TokenScore));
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
    for (size_t place = 0; place < ring_.size(); ++place) {
      auto* tokens = data_of<int32_t>(ring_[place].tokens);
      graphs.by_place[place] =
          device_.capture([this, seqs, tokens] { pass_->run(decode_shape(seqs), {}, {}, tokens); });
      if (!graphs.by_place[place]) return;
      // A graph's first replay is slow. This one runs while the next is being captured.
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
  if (const DecodeGraphs* graphs = graphs_for(place.shape)) {
    graphs->by_place[index]->replay();
    fetch_scores(plan, decode_shape(graphs->seqs), place);
  } else {
    pass_->run(place.shape, plan.descriptor.prompts(), plan.members,
               data_of<int32_t>(place.tokens));
    fetch_scores(plan, place.shape, place);
  }
  events_of(launched_).end->record();
  ++launched_;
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

// Outside the graphs, so that steps in which nobody wants logprobs pay nothing for them.
void Runner::fetch_scores(const StepPlan& plan, const StepShape& shape, RingPlace& place) {
  if (plan.scores_samples) {
    pass_->score_samples(shape, plan.descriptor.prompts());
    device_.copy(place.sample_scores.get(), pass_->sample_scores(),
                 place.shape.samples * sizeof(TokenScore));
  }
  for (const StepMember& member : plan.members) {
    const auto [first, count] = member.scored;
    if (count == 0) continue;
    device_.copy(data_of<TokenScore>(place.prompt_scores) + first, pass_->prompt_scores() + first,
                 count * sizeof(TokenScore));
  }
}

StepResults Runner::retire() {
  PLAIT_CHECK(steps_in_flight() > 0);
  const RingPlace& place = ring_[retired_ % ring_.size()];
  const StepEvents& events = events_of(retired_);
  events.end->wait();
  const size_t samples = place.shape.samples;
  const size_t rows = place.shape.rows;
  StepResults results{.tokens = {data_of<int32_t>(place.tokens), samples},
                      .sample_scores = {data_of<TokenScore>(place.sample_scores), samples},
                      .prompt_scores = {data_of<TokenScore>(place.prompt_scores), rows}};
  if (options_.timed) {
    results.seconds = events.end->seconds_since(*events.start);
    if (retired_ > 0)
      results.gap_seconds = events.start->seconds_since(*events_of(retired_ - 1).end);
  }
  ++retired_;
  return results;
}

}  // namespace plait
