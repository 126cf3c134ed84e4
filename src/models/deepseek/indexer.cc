#include "models/deepseek/indexer.h"

#include <algorithm>

#include "base/format.h"

namespace plait::deepseek {
namespace {

// Rows are scored a slab at a time, in so many floats, or in one row's if that is more.
constexpr int64_t kSlabScores = int64_t{32} << 20;
// With dealt records, a slab has at most so many rows, since the ranks exchange their choices.
constexpr int kDealtSlabRows = 1024;

}  // namespace

Indexer::Indexer(const Parts& parts, const std::string& module, const DeepSeekLayer& layer,
                 const Records& records, const float* frequencies)
    : context_(parts.shard().context),
      layer_(layer),
      records_(records),
      frequencies_(frequencies),
      head_weights_(parts.plain({module + ".indexer.weights_proj", parts.config.index_heads},
                                parts.hidden())),
      block_size_(parts.config.candidate_block_size),
      candidate_entries_(parts.config.candidate_blocks * block_size_) {
  const int round = records.keys.deal.round();
  if (candidate_entries_ > 0 && block_size_ % round != 0) {
    throw ConfigError(
        str("Its candidate blocks of {} records are not whole rounds of the ranks, which take {}.",
            block_size_, round));
  }
  const int most = std::max(parts.config.selected, parts.config.candidate_blocks);
  if (context_.size * most > kMostMerged) {
    throw ConfigError(
        str("Each rank would choose {} records or blocks, and {} can be merged in all.", most,
            kMostMerged));
  }
}

int Indexer::most_eligible(int end) const {
  const int visible = ceil_div(end, layer_.ratio);
  const int all = layer_.takes_candidates ? std::min(visible, candidate_entries_) : visible;
  const Deal& deal = records_.keys.deal;
  if (deal.parts() == 1) return round_up(all, kPageTokens);
  return round_up(round_up(all, candidate_entries_ > 0 ? block_size_ : deal.round()) / deal.parts(),
                  kPageTokens);
}

void Indexer::forward(const Pass& pass, Tensor x, Tensor q, const Choices& choices) const {
  Backend& backend = pass.backend;
  const Batch& batch = pass.batch;
  const int64_t widest = most_eligible(batch.slots.max_tokens);
  const int64_t room = std::max(widest, std::min(kSlabScores, widest * x.rows));
  auto scope = backend.scratch().scope();
  const Tensor weights = scope.take(x.rows, head_weights_.shape.rows, DType::kF32);
  auto* scores = scope.take_array<float>(room);
  auto* work = scope.take_array<float>(room);

  backend.begin_phase(kIndexer);
  backend.linear({.x = x, .projection = {.weight = &head_weights_, .out = weights}});
  backend.turn_queries({&batch, q, frequencies_, records_.keys.format.rounding});
  const auto choose_rows = [&](int first, int end, int end_position) {
    const int width = most_eligible(end_position);
    while (first < end) {
      auto rows = static_cast<int>(std::min<int64_t>(end - first, room / width));
      if (context_.size > 1) rows = std::min(rows, kDealtSlabRows);
      choose(backend,
             {.eligible = {&batch, first, records_.placed_keys(pass)},
              .q = q.row_range(first, rows),
              .weights = weights.row_range(first, rows),
              .scores = Tensor::dense(scores, DType::kF32, rows, width)},
             Tensor::dense(work, DType::kF32, rows, width), choices);
      first += rows;
    }
  };
  // Only the device knows how long generating sequences are.
  const int generating = batch.prompts.empty() ? x.rows : batch.shape.generating_rows;
  choose_rows(0, generating, batch.slots.max_tokens);
  int longest = 1;
  for (const SeqInfo& seq : batch.prompts) longest = std::max(longest, seq.start + seq.rows);
  choose_rows(generating, x.rows, longest);
}

void Indexer::choose(Backend& backend, ScoreEntriesArgs slab, Tensor work,
                     const Choices& all) const {
  Eligible& eligible = slab.eligible;
  const auto own = [&](const Tensor& rows) {
    return rows.row_range(eligible.first_row, slab.q.rows);
  };
  if (layer_.takes_candidates) {
    eligible.blocks = own(all.candidates);
    eligible.block_size = block_size_;
  }
  if (context_.size == 1) {
    slab.enough = layer_.makes_candidates ? std::min(all.selection.cols, candidate_entries_)
                                          : all.selection.cols;
  }
  backend.begin_phase(kIndexer);
  backend.score_entries(slab);
  choose_together(backend, {eligible, slab.scores, 0, work, own(all.selection)});
  if (!layer_.makes_candidates) return;
  backend.begin_phase(kCandidates);
  choose_together(backend, {eligible, slab.scores, block_size_, work, own(all.candidates)});
}

// Whatever is among the best of all is among the best of the rank that scores it highest.
void Indexer::choose_together(Backend& backend, ChooseEntriesArgs args) const {
  if (context_.size == 1) return backend.choose_entries(args);
  const Tensor out = args.out;
  // A dry run's contexts are the longest, so its slabs have the fewest rows.
  const int rows = backend.scratch().measuring()
                       ? std::min(args.eligible.batch->shape.rows, kDealtSlabRows)
                       : out.rows;
  auto scope = backend.scratch().scope();
  const Tensor list = scope.take(rows, 2 * out.cols, DType::kI32);
  const Tensor lists = scope.take(rows, context_.size * list.cols, DType::kI32);
  const auto merits_in = [&](const Tensor& ids) {
    Tensor merits = ids.col_range(out.cols, out.cols);
    merits.dtype = DType::kF32;
    return merits;
  };
  args.out = list.row_range(0, out.rows).col_range(0, out.cols);
  args.merits = merits_in(list);
  backend.choose_entries(args);
  backend.all_gather({context_, list, lists});
  const int64_t step = list.cols * int64_t{sizeof(int32_t)};
  backend.merge_choices({args.eligible,
                         args.by_blocks,
                         {lists.col_range(0, out.cols), context_.size, step},
                         {merits_in(lists), context_.size, step},
                         scope.take(rows, lists.cols, DType::kI32),
                         out});
}

}  // namespace plait::deepseek
