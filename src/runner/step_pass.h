// The ops of one step, over buffers that never move. Dry runs, eager steps and graphs all go
// through here, so they cannot drift apart.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "runner/parcel.h"
#include "scheduler/plan.h"

namespace plait {

// What logprobs are taken from: the model's logits, or those that a draw is made from.
enum class LogprobsMode : uint8_t {
  kRawLogprobs,
  kRawLogits,
  kProcessedLogprobs,
  kProcessedLogits
};

constexpr bool is_processed(LogprobsMode mode) {
  return mode == LogprobsMode::kProcessedLogprobs || mode == LogprobsMode::kProcessedLogits;
}

// What the host knows of a step.
struct StepView {
  StepShape shape;
  std::span<const SeqInfo> prompts;
  std::span<const Snapshot> snapshots;
  std::span<const int32_t* const> histories;
  std::optional<std::span<const SeqInfo>> reached;
  int place = 0;             // See Flight.
  bool best_logits = false;  // Whether its draws are among the best tokens alone.
};

// On the device or pinned.
struct StepOutputs {
  int32_t* tokens = nullptr;         // By sample.
  DraftOutcome* outcomes = nullptr;  // By generating sequence, in a step with drafts.
};

class StepPass {
 public:
  // The bytes of scratch that a StepPass and any step within `limits` need, by dry runs. The back
  // end is left without scratch.
  static size_t measure(Backend& backend, const Model& model, const StepLimits& limits);

  // Holds the bottom of the back end's scratch for as long as it lives.
  StepPass(Backend& backend, const Model& model, const StepLimits& limits, void* arena,
           LogprobsMode mode = LogprobsMode::kRawLogprobs);

  // Begins the step whose descriptor is in descriptor(), and drafts for it.
  void begin(const StepView& step, DraftOutcome* outcomes);
  // In a pipeline: runs this stage's layers. The first stage has begun the step, and the others
  // have its descriptor and its parcel.
  void run_stage(const StepView& step);
  // Sends one step on, and receives another. Either may be null.
  void hand_over(const StepView* sent, const StepView* received);
  // Goes on as far as the logits: in a pipeline, from where the last stage has ended. The scores of
  // the members' scored rows go to prompt_scores(), and their pooled rows to `hidden`, by batch
  // row.
  void forward(const StepView& step, std::span<const StepMember> members = {},
               void* hidden = nullptr);
  // Also accepts drafts.
  void draw(const StepView& step, const StepOutputs& outputs);
  // Scores the draws just made, into sample_scores().
  void score_draws(const StepView& step);
  // In place of those two.
  void steer_and_draw(const StepView& step, const SteeringTable& table, const StepOutputs& outputs,
                      bool scores);

  // On the device.
  void* descriptor() const { return descriptor_; }
  const TokenScore* sample_scores() const { return sample_scores_; }  // [samples]
  const TokenScore* prompt_scores() const { return prompt_scores_; }  // By batch row.

 private:
  Parcel parcel_of(const StepView& step) const;
  Batch batch_of(const StepView& step) const;
  void dry_run(const StepView& step, std::span<const StepMember> members = {});
  void begin_head(const Batch& batch) { backend_.begin_part({StepPart::kHead, &batch, 0, true}); }
  void draw_from(const Batch& batch, Tensor logits, const StepOutputs& outputs);
  void score(const Batch& batch, Tensor logits);
  void score_prompt(const Batch& batch, Tensor x, RowRange rows);

  Backend& backend_;
  const Model& model_;
  LogprobsMode mode_;
  Scratch::Scope memory_;
  Batch tables_;
  void* descriptor_;
  Tensor logits_;
  TokenScore* sample_scores_;
  TokenScore* prompt_scores_;
  std::vector<std::byte*> parcels_;  // By place. None without a pipeline.
};

// `seqs` sequences that each run one row and `depth` drafts, all of which draw.
constexpr StepView decode_step(int seqs, int depth = 0) {
  const int rows = seqs * (1 + depth);
  return {{rows, seqs, rows, seqs, rows, depth, rows - seqs}};
}

}  // namespace plait
