#include "backends/cuda/ngrams/exchange.h"
#include "backends/cuda/ptx/vectors.cuh"

namespace plait::cuda {
namespace {

constexpr int kThreads = 256;

template <typename T>
__device__ volatile T& uncached(T& value) {
  return value;
}

// No later kernel starts before it has ended, so those may read `asked` without waiting.
__global__ void ask_kernel(const __grid_constant__ AskParams p) {
  wait_for_previous();
  for (int i = threadIdx.x; i < p.rows * kMostNgramTokens; i += kThreads) {
    const RowInfo row = p.batch.rows[i / kMostNgramTokens];
    const int back = i % kMostNgramTokens;
    p.tokens[i] = row.slot == kPaddingSlot || back >= p.order || back > row.position
                      ? kBeforeStart
                      : p.batch.slots.token(row.slot, row.position - back);
  }
  uint32_t asked = 0;
  if (threadIdx.x == 0) {
    p.mailbox->lookup = p.lookup;
    p.mailbox->rows = p.rows;
    asked = *p.asked += p.tables;
  }
  __threadfence_system();
  __syncthreads();
  if (threadIdx.x == 0) uncached(p.mailbox->asked) = asked;
}

// One thread asks for all, since the bus answers such reads one at a time. The next kernel starts
// only when the rows are there, so it may read them without waiting.
__global__ void await_kernel(const __grid_constant__ AwaitParams p) {
  const uint32_t target = uncached(*p.asked) - p.later_tables;
  for (uint32_t answered = 0;; __nanosleep(500)) {
    asm volatile("ld.acquire.sys.u32 %0, [%1];"
                 : "=r"(answered)
                 : "l"(&p.mailbox->answered)
                 : "memory");
    if (static_cast<int32_t>(answered - target) >= 0) break;
  }
  allow_next();
  wait_for_previous();
}

__global__ void take_kernel(const __grid_constant__ TakeParams p) {
  allow_next();
  const int width = p.out.cols;
  const int own = 8 * (blockIdx.y * kThreads + threadIdx.x);
  const int col = min(own, width - 8);
  const std::byte* entry = p.tray.entry(blockIdx.x);
  const uint2 codes = __ldcv(reinterpret_cast<const uint2*>(entry + col));
  const uint32_t code = __ldcv(reinterpret_cast<const uint8_t*>(entry + width + col / kMicroGroup));
  const float scale = code == 0 ? 0x1p-127F : from_e8m0(code);
  float values[8];
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    const float2 pair = from_e4m3((i < 4 ? codes.x : codes.y) >> i % 4 * 8);
    values[i] = pair.x * scale;
    values[i + 1] = pair.y * scale;
  }
  const uint4 piece = round_piece(values, p.rounds);
  wait_for_previous();
  if (own < width) piece_of(p.out, blockIdx.x, col) = piece;
}

}  // namespace

void ask_for_rows(Queue& queue, const AskParams& params) {
  queue.launch(ask_kernel, {.threads = kThreads}, params);
}

void await_rows(Queue& queue, const AwaitParams& params) {
  queue.launch(await_kernel, {.threads = 1}, params);
}

void take_rows(Queue& queue, const TakeParams& params) {
  queue.launch(
      take_kernel,
      {.grid = dim3(params.out.rows, ceil_div(params.out.cols, 8 * kThreads)), .threads = kThreads},
      params);
}

}  // namespace plait::cuda
