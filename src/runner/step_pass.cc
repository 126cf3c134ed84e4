#include "runner/step_pass.h"

#include <algorithm>
#include <vector>

#include "runner/flight.h"
#include "speculation/sizes.h"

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
  StepPass pass(backend, model, limits, nullptr, LogprobsMode::kProcessedLogprobs);
  // Steps without prompts may take other kernels.
  for (const int seqs : graph_sizes(limits.seqs)) {
    for (const int depth : draft_depths(limits.drafts)) {
      if (!limits.allows(seqs, depth)) break;
      pass.dry_run(decode_step(seqs, depth));
    }
  }

  const StepWriter largest = largest_step(limits);
  const int prompt_rows = largest.shape().rows - limits.generating_rows;
  const StepMember scored{
      .scored = {limits.generating_rows, std::min(prompt_rows, pass.logits_.rows)}};
  StepView step{largest.shape(), largest.prompts()};
  step.shape.depth = limits.drafts;
  step.shape.samples = std::min(limits.samples(), step.shape.rows - 1);
  pass.dry_run(step, {&scored, 1});
  return backend.scratch().peak_bytes();
}

void StepPass::dry_run(const StepView& step, std::span<const StepMember> members) {
  const Shard& shard = model_.info().shard;
  if (!parcels_.empty()) run_stage(step);
  if (!shard.first_stage()) return;
  begin(step, nullptr);
  forward(step, members);
  steer_and_draw(step, {}, {}, true);
  if (shard.tensor.size == 1) return;
  StepView among_best = step;
  among_best.best_logits = true;
  forward(among_best);
}

StepPass::StepPass(Backend& backend, const Model& model, const StepLimits& limits, void* arena,
                   LogprobsMode mode)
    : backend_(backend),
      model_(model),
      mode_(mode),
      memory_(backend.scratch()),
      descriptor_(memory_.take_array<std::byte>(limits.descriptor_bytes())),
      logits_(memory_.take(std::max(limits.samples(), kMinLogitRows),
                           model.info().shard.first_stage() ? model.info().vocabulary : 0,
                           DType::kF32)),
      sample_scores_(memory_.take_array<TokenScore>(limits.samples())),
      prompt_scores_(memory_.take_array<TokenScore>(limits.rows)) {
  const size_t seqs = limits.seqs;
  tables_.rows = memory_.take_array<RowInfo>(limits.rows);
  tables_.seqs = memory_.take_array<SeqInfo>(seqs);
  tables_.sample_rows = memory_.take_array<int32_t>(limits.samples());
  tables_.slots = {
      .lengths = memory_.take_array<int32_t>(seqs),
      .accepted = memory_.take_array<int32_t>(seqs),
      .tokens = memory_.take_array<int32_t>(seqs * (limits.length + 1)),
      .pages = memory_.take_array<int32_t>(seqs * limits.pages()),
      .blocks = memory_.take_array<int32_t>(size_t{1} * limits.slots() * limits.state_blocks),
      .settings = memory_.take_array<SamplerSettings>(seqs),
      .arena = static_cast<std::byte*>(arena),
      .block_bytes = static_cast<int64_t>(model.state_layout().block_bytes()),
      .max_tokens = limits.length + 1,
      .max_pages = limits.pages(),
      .state_blocks = limits.state_blocks};
  if (limits.stages == 1) return;
  const size_t bytes =
      Parcel::bytes_for({.rows = limits.rows, .seqs = limits.seqs}, model.info().carried);
  parcels_.resize(Flight(limits.stages, false).places());
  for (std::byte*& parcel : parcels_) parcel = memory_.take_array<std::byte>(bytes);
}

Parcel StepPass::parcel_of(const StepView& step) const {
  return {parcels_.at(step.place), step.shape, model_.info().carried};
}

Batch StepPass::batch_of(const StepView& step) const {
  Batch batch = tables_;
  if (!parcels_.empty()) {
    const Parcel parcel = parcel_of(step);
    batch.rows = parcel.rows;
    batch.seqs = parcel.seqs;
    batch.sample_rows = parcel.sample_rows;
  }
  batch.shape = step.shape;
  batch.prompts = step.prompts;
  batch.snapshots = step.snapshots;
  batch.histories = step.histories;
  batch.reached = step.reached;
  return batch;
}

void StepPass::begin(const StepView& step, DraftOutcome* outcomes) {
  const Batch batch = batch_of(step);
  backend_.begin_step({.descriptor = static_cast<const StepHeader*>(descriptor_), .batch = &batch});
  if (step.shape.depth == 0 || model_.drafter() == nullptr) return;
  backend_.begin_part({StepPart::kDrafter, &batch});
  model_.drafter()->draft({backend_, batch, model_.state_layout()});
  backend_.take_drafts({batch, outcomes});
}

void StepPass::run_stage(const StepView& step) {
  const Batch batch = batch_of(step);
  if (!model_.info().shard.first_stage())
    backend_.adopt_step({static_cast<const StepHeader*>(descriptor_), &batch});
  backend_.begin_part({StepPart::kModel, &batch});
  model_.run_stage(backend_, batch, parcel_of(step).carried);
}

void StepPass::hand_over(const StepView* sent, const StepView* received) {
  const Group& stages = model_.info().shard.pipeline;
  const auto bytes_of = [&](const StepView* step, bool back) {
    if (step == nullptr) return std::span<std::byte>();
    return back ? parcel_of(*step).back : parcel_of(*step).onward;
  };
  backend_.hand_over({stages, bytes_of(sent, stages.rank + 1 == stages.size),
                      bytes_of(received, stages.rank == 0)});
}

void StepPass::forward(const StepView& step, std::span<const StepMember> members, void* hidden) {
  const Batch batch = batch_of(step);
  const StepShape& shape = step.shape;
  auto scope = backend_.scratch().scope();
  Tensor x;
  if (parcels_.empty()) {
    x = scope.take(shape.rows, model_.info().hidden, model_.info().activations);
    backend_.begin_part({StepPart::kModel, &batch});
    model_.forward(backend_, batch, x);
  } else {
    const Parcel parcel = parcel_of(step);
    x = parcel.carried[0];
    model_.end_pass(backend_, batch, parcel.carried);
  }
  for (const StepMember& member : members) {
    score_prompt(batch, x, member.scored);
    if (const auto [first, count] = member.pooled; count > 0) {
      const Tensor out = Tensor::dense(hidden, DType::kBF16, x.rows, x.cols);
      backend_.begin_part({StepPart::kHead, &batch, first});
      model_.hidden_states(backend_, x.row_range(first, count), out.row_range(first, count));
    }
  }
  if (shape.samples == 0) return;

  begin_head(batch);
  if (shape.samples < shape.rows) {
    const Tensor last_rows = scope.take(shape.samples, x.cols, x.dtype);
    backend_.gather_rows({.x = x, .rows = batch.sample_rows, .out = last_rows});
    x = last_rows;
  }
  (model_.*(step.best_logits ? &Model::best_logits : &Model::logits))(
      backend_, x, logits_.row_range(0, shape.samples));
}

void StepPass::draw(const StepView& step, const StepOutputs& outputs) {
  if (step.shape.samples == 0) return;
  const Batch batch = batch_of(step);
  begin_head(batch);
  draw_from(batch, logits_.row_range(0, step.shape.samples), outputs);
}

void StepPass::draw_from(const Batch& batch, Tensor logits, const StepOutputs& outputs) {
  backend_.sample({.batch = &batch, .logits = logits, .tokens = outputs.tokens});
  if (batch.shape.depth > 0) backend_.accept({batch, outputs.outcomes});
}

void StepPass::score_draws(const StepView& step) {
  const Batch batch = batch_of(step);
  begin_head(batch);
  score(batch, logits_.row_range(0, step.shape.samples));
}

void StepPass::steer_and_draw(const StepView& step, const SteeringTable& table,
                              const StepOutputs& outputs, bool scores) {
  const Batch batch = batch_of(step);
  auto scope = backend_.scratch().scope();
  const Tensor raw = logits_.row_range(0, step.shape.samples);
  const Tensor steered = scope.take(raw.rows, raw.cols, DType::kF32);
  begin_head(batch);
  backend_.steer({.batch = &batch, .table = table, .logits = raw, .out = steered});
  draw_from(batch, steered, outputs);
  if (!scores) return;
  if (is_processed(mode_)) backend_.filter({.batch = &batch, .logits = steered});
  score(batch, is_processed(mode_) ? steered : raw);
}

void StepPass::score(const Batch& batch, Tensor logits) {
  const bool as_logits =
      mode_ == LogprobsMode::kRawLogits || mode_ == LogprobsMode::kProcessedLogits;
  backend_.score(
      {.batch = &batch, .logits = logits, .scores = sample_scores_, .as_logits = as_logits});
}

void StepPass::score_prompt(const Batch& batch, Tensor x, RowRange rows) {
  const int end = rows.first + rows.count;
  for (int first = rows.first; first < end; first += logits_.rows) {
    const Tensor logits = logits_.row_range(0, std::min(logits_.rows, end - first));
    backend_.begin_part({StepPart::kHead, &batch, first});
    model_.logits(backend_, x.row_range(first, logits.rows), logits);
    backend_.score({.batch = &batch,
                    .logits = logits,
                    .first_prompt_row = first,
                    .scores = prompt_scores_ + first});
  }
}

}  // namespace plait
