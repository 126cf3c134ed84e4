#include "runner/step_pass.h"

#include <algorithm>
#include <vector>

namespace plait {
namespace {

// Prompts are scored as many rows at a time as the logits hold. Each slice reads the whole head.
constexpr int kMinLogitRows = 64;

// A step that is at least as large as any real one in every respect at once, and so larger than the
// limits allow: the most generating rows, and the most prompts, ending as late as they can.
StepWriter largest_step(const StepLimits& limits) {
  StepWriter step;
  step.add_generating(0, limits.generating_rows - limits.seqs + 1, true);
  for (int seq = 1; seq < limits.seqs; ++seq) step.add_generating(seq, 1, true);
  int rows_left = limits.rows;
  for (int seq = 0; seq < limits.seqs; ++seq) {
    const int rows = std::min(1 + rows_left, limits.length);
    rows_left -= rows - 1;
    step.add_prompt(seq, (limits.length - rows) / kPageTokens * kPageTokens, rows, false);
  }
  return step;
}

}  // namespace

size_t StepPass::measure(Backend& backend, const Model& model, const StepLimits& limits) {
  backend.scratch().start_measuring();
  StepPass pass(backend, model, limits, nullptr);
  // Steps without prompts may take other kernels.
  pass.run(decode_shape(1), {}, {}, nullptr);
  pass.run(decode_shape(limits.seqs), {}, {}, nullptr);
  pass.score_samples(decode_shape(limits.seqs), {});

  const StepWriter largest = largest_step(limits);
  const int prompt_rows = largest.shape().rows - limits.generating_rows;
  const StepMember scored{
      .scored = {limits.generating_rows, std::min(prompt_rows, pass.logits_.rows)}};
  pass.run(largest.shape(), largest.prompts(), {&scored, 1}, nullptr);
  return backend.scratch().peak_bytes();
}

StepPass::StepPass(Backend& backend, const Model& model, const StepLimits& limits, void* arena)
    : backend_(backend),
      model_(model),
      memory_(backend.scratch()),
      descriptor_(memory_.take_array<std::byte>(limits.descriptor_bytes())),
      logits_(
          memory_.take(std::max(limits.seqs, kMinLogitRows), model.info().vocabulary, DType::kF32)),
      sample_scores_(memory_.take_array<TokenScore>(limits.seqs)),
      prompt_scores_(memory_.take_array<TokenScore>(limits.rows)) {
  const size_t seqs = limits.seqs;
  tables_.rows = memory_.take_array<RowInfo>(limits.rows);
  tables_.seqs = memory_.take_array<SeqInfo>(seqs);
  tables_.sample_rows = memory_.take_array<int32_t>(seqs);
  tables_.slots = {.lengths = memory_.take_array<int32_t>(seqs),
                   .tokens = memory_.take_array<int32_t>(seqs * (limits.length + 1)),
                   .pages = memory_.take_array<int32_t>(seqs * limits.pages()),
                   .blocks = memory_.take_array<int32_t>(seqs * limits.state_blocks),
                   .settings = memory_.take_array<SamplerSettings>(seqs),
                   .arena = static_cast<std::byte*>(arena),
                   .block_bytes = static_cast<int64_t>(model.state_layout().block_bytes()),
                   .max_tokens = limits.length + 1,
                   .max_pages = limits.pages(),
                   .state_blocks = limits.state_blocks};
}

void StepPass::run(const StepShape& shape, std::span<const SeqInfo> prompts,
                   std::span<const StepMember> members, int32_t* tokens) {
  Batch batch = tables_;
  batch.shape = shape;
  batch.prompts = prompts;
  auto scope = backend_.scratch().scope();
  Tensor x = scope.take(shape.rows, model_.info().hidden);

  backend_.begin_step({.descriptor = static_cast<const StepHeader*>(descriptor_), .batch = &batch});
  model_.forward(backend_, batch, x);
  for (const StepMember& member : members) score_prompt(batch, x, member.scored);
  if (shape.samples == 0) return;

  if (shape.samples < shape.rows) {
    const Tensor last_rows = scope.take(shape.samples, x.cols);
    backend_.gather_rows({.x = x, .rows = batch.sample_rows, .out = last_rows});
    x = last_rows;
  }
  const Tensor logits = logits_.row_range(0, shape.samples);
  model_.logits(backend_, x, logits);
  backend_.sample({.batch = &batch, .logits = logits, .tokens = tokens});
}

void StepPass::score_samples(const StepShape& shape, std::span<const SeqInfo> prompts) {
  Batch batch = tables_;
  batch.shape = shape;
  batch.prompts = prompts;
  backend_.score(
      {.batch = &batch, .logits = logits_.row_range(0, shape.samples), .scores = sample_scores_});
}

void StepPass::score_prompt(const Batch& batch, Tensor x, RowRange rows) {
  const int end = rows.first + rows.count;
  for (int first = rows.first; first < end; first += logits_.rows) {
    const Tensor logits = logits_.row_range(0, std::min(logits_.rows, end - first));
    model_.logits(backend_, x.row_range(first, logits.rows), logits);
    backend_.score({.batch = &batch,
                    .logits = logits,
                    .first_prompt_row = first,
                    .scores = prompt_scores_ + first});
  }
}

}  // namespace plait
