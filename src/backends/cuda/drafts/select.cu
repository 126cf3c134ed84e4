// DFlash2's selector. Contract: ops/draft_layers.h.
// Work      A block for each row lists its candidates. Then a block for each sequence walks its
//           rows, with a warp for each candidate.
#include "backends/cuda/kernels.h"
#include "backends/cuda/sampling/search.cuh"

namespace plait::cuda {
namespace sampling {
namespace {

static_assert(kMostCandidates <= kMaxListed);

struct SelectParams {
  SelectDraftsArgs args;
  Batch batch;
  Rows rows;
  Key* listed;  // [rows, candidates]
};

__global__ void __launch_bounds__(kSearchThreads)
    list_kernel(const __grid_constant__ SelectParams p) {
  __shared__ Search search;
  allow_next();
  wait_for_previous();
  if (p.batch.rows[blockIdx.x].slot == kPaddingSlot) return;
  search.list_first(p.rows[blockIdx.x], p.args.candidates);
  if (threadIdx.x < p.args.candidates) {
    p.listed[blockIdx.x * p.args.candidates + threadIdx.x] = search.listed[threadIdx.x];
  }
}

__global__ void __launch_bounds__(kSearchThreads)
    walk_kernel(const __grid_constant__ SelectParams p) {
  __shared__ Search search;
  allow_next();
  wait_for_previous();
  const SelectDraftsArgs& args = p.args;
  const SeqInfo seq = p.batch.seqs[blockIdx.x];
  if (seq.slot == kPaddingSlot) return;
  const SamplerSettings& settings = p.batch.slots.settings[seq.slot];
  const int64_t rank = args.context.cols;
  int token = p.batch.rows[seq.first_row].token;
  for (int i = 1; i < seq.rows; ++i) {
    const int row = seq.first_row + i;
    const uint16_t* context = static_cast<uint16_t*>(args.context.data) + row * args.context.stride;
    Key best = 0;
    for (int index = threadIdx.x / kWarpSize; index < args.candidates; index += kSearchWarps) {
      const Key key = p.listed[row * args.candidates + index];
      const int candidate = token_of(key);
      float sum = 0;
#pragma unroll 8
      for (int r = threadIdx.x % kWarpSize; r < rank; r += kWarpSize) {
        sum += bf16_low(args.predecessor[token * rank + r]) * bf16_low(context[r]) *
               bf16_low(args.successor[candidate * rank + r]);
      }
      float score = logit_of(key) + lane_sum(sum);
      if (settings.temperature > 0) {
        score = score / settings.temperature + gumbel_noise(settings.key, seq.start + i, candidate);
      }
      best = max(best, key_of(canonical(score), candidate));
    }
    token = token_of(search.largest(best));
    if (threadIdx.x == 0) p.batch.slots.token(seq.slot, seq.start + i) = token;
  }
}

}  // namespace
}  // namespace sampling

void select_drafts(Queue& queue, const SelectDraftsArgs& args) {
  using namespace sampling;
  const StepShape& shape = args.batch->shape;
  auto scratch = queue.scratch().scope();
  const SelectParams params{args, *args.batch, take_rows(scratch, args.logits),
                            scratch.take_array<Key>(size_t{1} * shape.rows * args.candidates)};
  find_leaders(queue, params.rows, shape.rows);
  queue.launch(list_kernel, {.grid = dim3(shape.rows), .threads = kSearchThreads}, params);
  queue.launch(walk_kernel, {.grid = dim3(shape.seqs), .threads = kSearchThreads}, params);
}

}  // namespace plait::cuda
