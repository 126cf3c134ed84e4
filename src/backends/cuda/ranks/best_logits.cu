// The ops of ops/best_logits.h.
#include "backends/cuda/kernels.h"
#include "backends/cuda/ptx/select.cuh"

namespace plait::cuda {
namespace {

using namespace selection;

static_assert(kBestSpan == kSpan);

// A block for each span of each row, as in the next.
__global__ void __launch_bounds__(kThreads) list_kernel(const __grid_constant__ ListBestArgs args) {
  allow_next();
  wait_for_previous();
  const int first = blockIdx.y * kSpan;
  const int size = min(args.logits.cols - first, kSpan);
  const float* logits = element_of<float>(args.logits, blockIdx.x, first);
  auto* list = reinterpret_cast<TokenLogit*>(element_of<int32_t>(args.lists, blockIdx.x)) +
               blockIdx.y * kBestTokens;
  if (const int place = threadIdx.x; place >= size && place < kBestTokens) list[place] = {-1, 0};
  if (size <= 0) return;
  keep_best(
      size, min(size, kBestTokens), [&](int i) { return rank_of(fminf(logits[i], INFINITY)); },
      [&](int place, int i) {
        list[place] = {args.first_token + first + i, fminf(logits[i], INFINITY)};
      });
}

__global__ void __launch_bounds__(kThreads)
    spread_best_kernel(const __grid_constant__ SpreadBestArgs args) {
  allow_next();
  wait_for_previous();
  const int first = blockIdx.y * kSpan;
  const int end = min(first + kSpan, args.out.cols);
  float* out = element_of<float>(args.out, blockIdx.x);
  for (int token = first + threadIdx.x; token < end; token += kThreads) out[token] = -INFINITY;
  __syncthreads();
  const auto* list = reinterpret_cast<TokenLogit*>(element_of<int32_t>(args.lists, blockIdx.x));
  for (int i = threadIdx.x; i < args.lists.cols / 2; i += kThreads) {
    const auto [token, logit] = list[i];
    if (token >= first && token < end) out[token] = logit;
  }
}

}  // namespace

void list_best(Queue& queue, const ListBestArgs& args) {
  const dim3 grid(args.lists.rows, args.lists.cols / best_list_words(1));
  queue.launch(list_kernel, {.grid = grid, .threads = kThreads}, args);
}

void spread_best(Queue& queue, const SpreadBestArgs& args) {
  const dim3 grid(args.out.rows, ceil_div(args.out.cols, kSpan));
  queue.launch(spread_best_kernel, {.grid = grid, .threads = kThreads}, args);
}

}  // namespace plait::cuda
