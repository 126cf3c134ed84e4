// Masks, biases and penalties. Contract: ops/steer.h.
// Work      A block for each slice of a row's tokens. With penalties, it reads the slot's whole
//           history and counts those of its own slice, so no counts are kept between steps.
// Order     None matters: the counts are integers.
#include "backends/cuda/kernels.h"
#include "backends/cuda/ptx/common.cuh"

namespace plait::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kSliceTokens = 4096;

struct SteerParams {
  SteeringTable table;
  const int32_t* sample_rows;
  const RowInfo* rows;
  SlotTables slots;
  float* logits;
  float* out;
  int64_t logits_stride;
  int64_t out_stride;
  int vocabulary;
};

__global__ void __launch_bounds__(kThreads) steer_kernel(const __grid_constant__ SteerParams p) {
  __shared__ uint32_t seen[kSliceTokens];  // Twice the times generated, plus 1 if in the prompt.
  __shared__ float biases[kSliceTokens];
  __shared__ uint32_t mask[kSliceTokens / 32];
  __shared__ uint32_t steering_words[sizeof(Steering) / 4];
  allow_next();
  wait_for_previous();
  const RowInfo info = p.rows[p.sample_rows[blockIdx.y]];
  if (info.slot == kPaddingSlot) return;
  const int first = blockIdx.x * kSliceTokens;
  const unsigned count = min(kSliceTokens, p.vocabulary - first);

  // The table may be across the bus, so each word of it is read once.
  const SteeringRow row = p.table[blockIdx.y];
  if (threadIdx.x < sizeof(Steering) / 4) {
    steering_words[threadIdx.x] = reinterpret_cast<const uint32_t*>(&row.steering)[threadIdx.x];
  }
  for (int i = threadIdx.x; i < kSliceTokens; i += kThreads) {
    seen[i] = 0;
    biases[i] = 0;
  }
  __syncthreads();
  Steering steering;
  memcpy(&steering, steering_words, sizeof(steering));

  if (threadIdx.x < ceil_div(count, 32U)) {
    mask[threadIdx.x] = steering.mask == MaskKind::kNone ? ~0U : row.mask[first / 32 + threadIdx.x];
  }
  for (int i = threadIdx.x; i < steering.bias_count; i += kThreads) {
    const TokenBias entry = row.biases[i];
    if (const unsigned place = entry.token - first; place < count) biases[place] = entry.bias;
  }
  for (int position = threadIdx.x; steering.penalizes() && position <= info.position;
       position += kThreads) {
    const unsigned place = p.slots.token(info.slot, position) - first;
    if (place >= count) continue;
    position < steering.prompt_length ? atomicOr(&seen[place], 1) : atomicAdd(&seen[place], 2);
  }
  __syncthreads();

  float* logits = p.logits + blockIdx.y * p.logits_stride + first;
  float* out = p.out + blockIdx.y * p.out_stride + first;
  for (unsigned i = threadIdx.x; i < count; i += kThreads) {
    const bool allowed = (mask[i / 32] >> i % 32 & 1) != 0;
    if (!allowed && steering.mask == MaskKind::kGrammar) logits[i] = -INFINITY;
    const float logit = (allowed ? logits[i] : -INFINITY) + biases[i];
    out[i] = seen[i] != 0 ? steering.penalized(logit, seen[i] / 2) : logit;
  }
}

}  // namespace

void steer(Queue& queue, const SteerArgs& args) {
  const Batch& batch = *args.batch;
  const dim3 grid(ceil_div(args.logits.cols, kSliceTokens), batch.shape.samples);
  queue.launch(
      steer_kernel, {.grid = grid, .threads = kThreads},
      SteerParams{args.table, batch.sample_rows, batch.rows, batch.slots, args.logits.row<float>(),
                  args.out.row<float>(), args.logits.stride, args.out.stride, args.logits.cols});
}

}  // namespace plait::cuda
