// Speculation's bookkeeping: a thread for each sequence, and for prompt lookup a block. Contract:
// ops/drafts.h.
#include "backends/cuda/kernels.h"
#include "backends/cuda/ptx/common.cuh"

namespace plait::cuda {
namespace {

constexpr int kSeqThreads = 32;
constexpr int kLookUpThreads = 1024;

template <typename Args>
__global__ void each_sequence_kernel(const __grid_constant__ Args args) {
  wait_for_previous();
  const int seq = blockIdx.x * kSeqThreads + threadIdx.x;
  if (seq < args.batch.shape.generating_seqs) args.run(seq);
}

// Later kernels may read a batch early, so none starts until this one has ended.
template <typename Args>
void run_each_sequence(Queue& queue, const Args& args) {
  const dim3 grid(ceil_div(args.batch.shape.generating_seqs, kSeqThreads));
  queue.launch(each_sequence_kernel<Args>, {.grid = grid, .threads = kSeqThreads}, args);
  queue.barrier();
}

__global__ void __launch_bounds__(kLookUpThreads)
    look_up_kernel(const __grid_constant__ LookUpArgs args) {
  __shared__ unsigned long long best;
  allow_next();
  if (threadIdx.x == 0) best = 0;
  const SeqInfo seq = args.batch.seqs[blockIdx.x];
  wait_for_previous();
  if (seq.drafts == 0) return;
  __syncthreads();
  uint64_t own = 0;
  for (int end = threadIdx.x; end < seq.start; end += kLookUpThreads) {
    own = max(own, args.merit(seq, end));
  }
  if (own != 0) atomicMax(&best, own);
  __syncthreads();
  if (threadIdx.x == 0) args.propose(seq, best);
}

}  // namespace

void begin_drafts(Queue& queue, const BeginDraftsArgs& args) { run_each_sequence(queue, args); }
void take_drafts(Queue& queue, const TakeDraftsArgs& args) { run_each_sequence(queue, args); }
void accept(Queue& queue, const AcceptArgs& args) { run_each_sequence(queue, args); }

void look_up(Queue& queue, const LookUpArgs& args) {
  queue.launch(look_up_kernel,
               {.grid = dim3(args.batch.shape.generating_seqs), .threads = kLookUpThreads}, args);
}

}  // namespace plait::cuda
