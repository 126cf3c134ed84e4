#include "models/deepseek/session.h"

#include <numeric>
#include <utility>

namespace plait::test {

Session::Session(Backend& backend, const Model& model, std::vector<int32_t> tokens)
    : backend_(backend),
      model_(model),
      tokens_(std::move(tokens)),
      history_(tokens_.size() + kMaxDrafts + 1) {
  const StateLayout& layout = model.state_layout();
  const auto max_tokens = static_cast<int>(history_.size());
  const int pages = ceil_div(max_tokens, kPageTokens);
  block_ids_.resize(pages + layout.state_blocks());
  std::iota(block_ids_.begin(), block_ids_.end(), 0);
  const size_t bytes = block_ids_.size() * layout.block_bytes();
  arena_ = backend.device().allocate(bytes);
  backend.device().fill(arena_.get(), 0xff, bytes);
  backend.scratch().reserve(backend.device(), size_t{64} << 20);
  slots_ = {.lengths = &length_,
            .accepted = &accepted_,
            .tokens = history_.data(),
            .pages = block_ids_.data(),
            .blocks = block_ids_.data() + pages,
            .settings = &settings_,
            .arena = static_cast<std::byte*>(arena_.get()),
            .block_bytes = static_cast<int64_t>(layout.block_bytes()),
            .max_tokens = max_tokens,
            .max_pages = pages,
            .state_blocks = layout.state_blocks()};
}

Table Session::prompt(int rows) {
  writer_.add_prompt(0, length_, rows, false, tokens_.data());
  return run();
}

Table Session::generate(int rows) {
  writer_.add_generating(0, rows, false);
  return run();
}

Row Session::prompt_end(int rows, int reached) {
  const int first = length_ + rows - reached;
  writer_.add_prompt(0, length_, rows, false, tokens_.data());
  writer_.clear_reach();
  writer_.add_reach(first, reached, first);
  return run().back();
}

Row Session::verify(int drafts) {
  writer_.add_verifying(0, drafts);
  run();
  return {&history_[length_], &history_[length_ + drafts]};
}

Table Session::run() {
  writer_.patch(SlotTable::kTokens, 0, 0, tokens_);
  const StepShape& shape = writer_.shape();
  auto scope = backend_.scratch().scope();
  const size_t bytes = StepWriter::bytes_for(1, 1, tokens_.size());
  auto* descriptor = scope.take_array<std::byte>(bytes);
  writer_.write({descriptor, bytes});
  const Batch batch{.shape = shape,
                    .prompts = writer_.prompts(),
                    .rows = scope.take_array<RowInfo>(shape.rows),
                    .seqs = scope.take_array<SeqInfo>(1),
                    .sample_rows = scope.take_array<int32_t>(shape.rows),
                    .slots = slots_,
                    .histories = writer_.histories(),
                    .reached = writer_.reached()};
  backend_.begin_step({reinterpret_cast<const StepHeader*>(descriptor), &batch});
  if (shape.depth > 0) {
    model_.drafter()->draft({backend_, batch, model_.state_layout()});
    backend_.take_drafts({batch, scope.take_array<DraftOutcome>(1)});
  }
  const ModelInfo& info = model_.info();
  const Tensor x = scope.take(shape.rows, info.hidden, info.activations);
  const Tensor logits = scope.take(shape.rows, info.vocabulary, DType::kF32);
  model_.forward(backend_, batch, x);
  model_.logits(backend_, x, logits);
  writer_.clear();
  return table_of(logits);
}

}  // namespace plait::test
