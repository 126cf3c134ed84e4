// The ops of one step, over buffers that never move. Dry runs, eager steps and graphs all go
// through here, so they cannot drift apart.
#pragma once

#include <cstdint>
#include <span>

#include "models/model.h"
#include "scheduler/plan.h"

namespace plait {

class StepPass {
 public:
  // The bytes of scratch that a StepPass and any step within `limits` need, by dry runs. The back
  // end is left without scratch.
  static size_t measure(Backend& backend, const Model& model, const StepLimits& limits);

  // Holds the bottom of the back end's scratch for as long as it lives.
  StepPass(Backend& backend, const Model& model, const StepLimits& limits, void* arena);

  // Runs the step whose descriptor is in descriptor(). The draws go to `tokens`, and the scores of
  // the members' scored rows to prompt_scores().
  void run(const StepShape& shape, std::span<const SeqInfo> prompts,
           std::span<const StepMember> members, int32_t* tokens);
  // Scores the draws of the step just run, into sample_scores().
  void score_samples(const StepShape& shape, std::span<const SeqInfo> prompts);

  // On the device.
  void* descriptor() const { return descriptor_; }
  const TokenScore* sample_scores() const { return sample_scores_; }  // [samples]
  const TokenScore* prompt_scores() const { return prompt_scores_; }  // By batch row.

 private:
  void score_prompt(const Batch& batch, Tensor x, RowRange rows);

  Backend& backend_;
  const Model& model_;
  Scratch::Scope memory_;
  Batch tables_;
  void* descriptor_;
  Tensor logits_;
  TokenScore* sample_scores_;
  TokenScore* prompt_scores_;
};

// `seqs` sequences that each run one row and draw a token.
constexpr StepShape decode_shape(int seqs) { return {seqs, seqs, seqs, seqs, seqs}; }

}  // namespace plait
