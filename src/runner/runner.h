// Queues planned steps on a device, and collects their results, without ever making it wait.
//
// Between two steady decode steps the queue holds one event and nothing else. Their descriptors are
// equal, since the device keeps the lengths, so the copy is left out; and the sampler writes its
// draws straight into a pinned ring. That is why there is a graph for each size and ring place.
//
// How a draw is steered depends on the draw before it. So a steered step is queued only as far as
// its logits, and the host works out the rest, masks above all, while that much runs.
//
// Drafting, verifying and accepting are one graph, of which there is one for each depth too. Where
// the vocabulary is split, it exchanges only the best logits; a step that needs all is queued like
// a steered one. In a pipeline, a stage's layers are one graph, and what ends a step is another.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "runner/flight.h"
#include "runner/step_pass.h"
#include "speculation/sizes.h"
#include "trace/watcher.h"

namespace plait {

struct RunnerOptions {
  StepLimits limits;
  size_t scratch_bytes = 0;  // From StepPass::measure.
  int blocks = 0;
  bool graphs = true;  // Where the device has them.
  bool timed = false;  // Costs one more event in each step.
  bool pooling = false;
  LogprobsMode logprobs_mode = LogprobsMode::kRawLogprobs;
};

// The spans last until the next launch.
struct StepResults {
  std::span<const int32_t> tokens;            // By sample.
  std::span<const DraftOutcome> outcomes;     // See StepOutputs.
  std::span<const TokenScore> sample_scores;  // By sample, for those who asked.
  std::span<const TokenScore> prompt_scores;  // By batch row, for scored rows.
  const uint16_t* hidden = nullptr;           // BF16, by batch row, for pooled rows.
  // When timed, by the device's clock: the step's own work, and the time before it since the end of
  // the step before, which holds any wait for the host and the descriptor's copy.
  double seconds = 0;
  double gap_seconds = 0;
};

class Runner {
 public:
  Runner(Backend& backend, const Model& model, const RunnerOptions& options);
  ~Runner();
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;

  void* arena() const { return arena_.get(); }
  // How many sizes of decode step are captured.
  int graphs() const { return static_cast<int>(graphs_.size()); }
  const Flight& flight() const { return flight_; }

  // Launches the step, or with null only moves the pipeline on. A plan must last until it retires.
  void turn(const StepPlan* plan);

  // While the flight awaits steering, and once that step is the oldest: fill in a row of steering()
  // for each of its samples, and finish it.
  const SteeringTable& steering() const { return steering_; }
  // Waits for that step's drafts. Of the outcomes, only they and their counts are there yet.
  std::span<const DraftOutcome> await_drafts() const;
  void finish();

  // Waits for the oldest step in flight. What the back end's watchers have to say goes to `report`.
  StepResults retire(StepReport& report);

 private:
  struct PlaceGraphs {
    std::unique_ptr<Graph> stage;  // In a pipeline.
    std::unique_ptr<Graph> to_draws;
    // Outside a pipeline, drafting, if there is any, is queued op by op before it.
    std::shared_ptr<Graph> to_logits;
  };

  // A step in flight, and its pinned memory.
  struct RingPlace {
    Buffer descriptor;
    size_t descriptor_bytes = 0;
    Buffer tokens;
    Buffer outcomes;
    Buffer sample_scores;
    Buffer prompt_scores;
    Buffer hidden;
    std::unique_ptr<Event> drafted;
    const StepPlan* plan = nullptr;
    StepView step;
    const PlaceGraphs* graphs = nullptr;

    const StepShape& shape() const { return plan->descriptor.shape(); }
    StepOutputs outputs() const;
    std::span<const DraftOutcome> draft_outcomes() const;
  };

  struct DecodeGraphs {
    StepShape shape;
    std::vector<PlaceGraphs> by_place;
  };

  struct StepEvents {
    std::unique_ptr<Event> start;
    std::unique_ptr<Event> end;
  };

  bool pipelined() const { return flight_.stages() > 1; }
  RingPlace& place_of(uint64_t step) { return ring_[flight_.place_of(step)]; }
  void capture_graphs();
  bool capture(StepView step);
  const DecodeGraphs* graphs_for(const StepShape& shape) const;
  void admit(const StepPlan& plan);
  std::span<Watcher* const> watchers_of(uint64_t step);
  void attend(std::optional<uint64_t> step);
  void start_step(uint64_t number);
  void run_to_end(uint64_t number);
  void send_descriptor(uint64_t number);
  void end_step(uint64_t number);
  bool draws_in_graph(const StepPlan& plan) const;
  StepEvents& events_of(uint64_t step) { return events_[step % events_.size()]; }

  Device& device_;
  std::vector<Watcher*> watchers_;
  RunnerOptions options_;
  Shard shard_;
  Flight flight_;
  size_t block_bytes_;
  Buffer arena_;
  std::array<Buffer, 3> steering_memory_;
  SteeringTable steering_;
  std::unique_ptr<StepPass> pass_;
  std::vector<RingPlace> ring_;
  // One more than are in flight, because a step is timed from the end of the one before.
  std::vector<StepEvents> events_;
  std::vector<DecodeGraphs> graphs_;  // By ascending size, and then depth.
};

}  // namespace plait
