#include "backends/cuda/attention/runs.h"

#include <algorithm>

namespace plait::cuda::attn {

Runs take_runs(Scratch::Scope& scratch, const Queue& queue, const Params& params) {
  if (!queue.hopper() || params.slots.max_pages <= kRunPages) return {};
  const size_t warps = size_t{kWgmmaWarps} * prompt_blocks<kWgmmaQueries>(params);
  return {.folds = scratch.take_array<float4>(warps * Runs::fold_size(params.head_dim)),
          .folded = scratch.take_array<int>(warps)};
}

Runs plan_runs(Runs runs, const Queue& queue, const Params& params,
               std::span<const SeqInfo> prompts) {
  // A block starts about as slowly as it takes four pages, so splitting is not free. With this many
  // rounds of blocks, only the last round, which would leave multiprocessors idle, is worth it.
  constexpr int kManyRounds = 3;
  int longest = 0;
  int64_t work = 0;
  for (const SeqInfo& prompt : prompts) {
    longest = std::max(longest, pages_of(prompt));
    work += int64_t{pages_of(prompt)} * ceil_div(prompt.rows * params.group, kWgmmaQueries) *
            params.kv_heads;
  }
  const int blocks = prompt_blocks<kWgmmaQueries>(params);
  runs.most = ceil_div(longest, kRunPages);
  if (runs.most > 1) {
    const bool many = work >= int64_t{kManyRounds} * queue.sm_count() * longest;
    runs.split = many ? blocks % queue.sm_count() : blocks;
  }
  runs.whole = blocks - runs.split;
  return runs;
}

}  // namespace plait::cuda::attn
