// How Hopper's prompt attention shares a long context among multiprocessors.
//
// A query's pages are cut into runs at multiples of kRunPages. Its result is defined as the fold of
// the runs' own softmaxes, first to last, and the fold so far passes from run to run through
// scratch. So it changes no bit whether one block takes all of a query's runs, or each has a block.
#pragma once

#include "backends/cuda/attention/launch.h"

namespace plait::cuda::attn {

// Long enough that a fold costs next to nothing, and a multiple of the period of a block's buffers.
inline constexpr int kRunPages = 128;

inline constexpr int kWgmmaQueries = 128;  // In a block.
inline constexpr int kWgmmaWarps = 8;

// Of the blocks of queries, the first `whole` take all their runs. Then come the first runs of all
// the others, their second runs, and so on. Blocks start in that order, so none waits for a later
// one.
struct Runs {
  int whole = 0;
  int split = 0;
  int most = 1;             // Runs of any query.
  float4* folds = nullptr;  // For each warp of each block of queries.
  int* folded = nullptr;    // For each warp of each split one: how many runs its fold covers.

  // Each lane's outputs, then its greatest scores and sums.
  PLAIT_HOST_DEVICE static constexpr int fold_size(int head_dim) { return (head_dim / 8 + 1) * 32; }
};

// Takes the scratch for any of the step's prompts.
Runs take_runs(Scratch::Scope& scratch, const Queue& queue, const Params& params);
// Decides which blocks to split, for the prompts that `params` describes.
Runs plan_runs(Runs runs, const Queue& queue, const Params& params,
               std::span<const SeqInfo> prompts);

void attend_prompts_wgmma(Queue& queue, const Params& params, const Runs& runs);

}  // namespace plait::cuda::attn
