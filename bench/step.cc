#include "step.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/hash.h"

namespace plait::bench {

Step::Step(Case& owner, const std::vector<StateDecl>& decls, const Load& load,
           const SamplerSettings& settings)
    : layout_(decls) {
  const int max_tokens = load.max_start + load.rows + 1;
  const int max_pages = ceil_div(max_tokens, kPageTokens);
  const int state_blocks = layout_.state_blocks();
  const bool paged = std::ranges::any_of(
      decls, [](const StateDecl& decl) { return decl.kind == StateKind::kPaged; });

  std::vector<RowInfo> rows;
  std::vector<int32_t> lengths;
  std::vector<int32_t> sample_rows;
  std::vector<SamplerSettings> all_settings(load.seqs, settings);
  for (int seq = 0; seq < load.seqs; ++seq) {
    const int start =
        load.min_start + (load.max_start - load.min_start) * (2 * seq + 1) / (2 * load.seqs);
    seqs_.push_back({.slot = seq, .start = start, .first_row = seq * load.rows, .rows = load.rows});
    for (int i = 0; i < load.rows; ++i) {
      rows.push_back({.slot = seq, .position = start + i, .token = 0, .seq = seq});
    }
    lengths.push_back(start + load.rows);
    sample_rows.push_back((seq + 1) * load.rows - 1);
    all_settings[seq].key = keyed_bits(settings.key, seq);
  }

  // The state blocks of all sequences, then their pages.
  const int first_page = load.seqs * state_blocks;
  std::vector<int32_t> blocks(first_page + (paged ? load.seqs * max_pages : 1));
  std::iota(blocks.begin(), blocks.end(), 0);
  for (size_t i = 1; i < blocks.size(); ++i) {
    std::swap(blocks[i], blocks[keyed_bits(0, i) % (i + 1)]);
  }
  int32_t* table = owner.upload(blocks);
  const size_t arena_bytes = std::max<size_t>(blocks.size() * layout_.block_bytes(), 1);

  const int row_count = load.seqs * load.rows;
  batch_ = {.shape = {.rows = row_count,
                      .seqs = load.seqs,
                      .generating_rows = load.prompt ? 0 : row_count,
                      .generating_seqs = load.prompt ? 0 : load.seqs,
                      .samples = load.seqs},
            .rows = owner.upload(rows),
            .seqs = owner.upload(seqs_),
            .sample_rows = owner.upload(sample_rows),
            .slots = {.lengths = owner.upload(lengths),
                      .accepted = owner.upload(std::vector<int32_t>(lengths.size())),
                      .tokens = owner.upload(std::vector<int32_t>(load.seqs * max_tokens)),
                      .pages = table + first_page,
                      .blocks = table,
                      .settings = owner.upload(all_settings),
                      .arena = static_cast<std::byte*>(owner.random_bytes(arena_bytes)),
                      .block_bytes = static_cast<int64_t>(layout_.block_bytes()),
                      .max_tokens = max_tokens,
                      .max_pages = max_pages,
                      .state_blocks = state_blocks}};
  if (load.prompt) batch_.prompts = seqs_;
}

}  // namespace plait::bench
