// begin_step, in which one block turns the descriptor into the arrays that every layer reads,
// adopt_step and narrow_step.
#include <algorithm>

#include "backends/cuda/kernels.h"
#include "backends/cuda/ptx/common.cuh"

namespace plait::cuda {
namespace {

constexpr int kThreads = 1024;

struct StepParams {
  const StepHeader* header;
  StepShape shape;
  RowInfo* rows;
  SeqInfo* seqs;
  int32_t* sample_rows;
  SlotTables slots;
};

// The last i in [0, count) with start_of(i) <= value.
template <typename StartOf>
__device__ int find_range(int count, int value, StartOf start_of) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (start_of(middle) <= value ? low : high) = middle;
  }
  return low;
}

__device__ void apply_patches(const StepParams& p) {
  const int count = p.header->patch_count;
  if (count == 0) return;
  const StepPatch* patches = p.header->patches();
  const int words = patches[count - 1].source + patches[count - 1].count;
  for (int word = threadIdx.x; word < words; word += kThreads) {
    const StepPatch patch =
        patches[find_range(count, word, [&](int i) { return patches[i].source; })];
    p.slots.words(static_cast<SlotTable>(patch.table),
                  patch.slot)[patch.first + word - patch.source] = p.header->values()[word];
  }
}

// The sum of `value` over earlier threads, plus `total`, which then grows by the whole block's.
__device__ int sum_before(int value, int& total) {
  __shared__ int warp_sums[kThreads / kWarpSize];
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  const int through = lane_prefix_sum(value);
  __syncthreads();
  if (lane == kWarpSize - 1) warp_sums[warp] = through;
  __syncthreads();
  const int before = total + __reduce_add_sync(kAllLanes, lane < warp ? warp_sums[lane] : 0);
  total += __reduce_add_sync(kAllLanes, warp_sums[lane]);
  return before + through - value;
}

// Returns the rows of all sequences.
__device__ int fill_seqs(const StepParams& p) {
  int rows = 0;
  int samples = 0;
  for (int first = 0; first < p.shape.seqs; first += kThreads) {
    const int seq = first + threadIdx.x;
    const bool present = seq < p.shape.seqs;
    const StepEntry entry = seq < p.header->entry_count
                                ? p.header->entries()[seq]
                                : StepEntry{kPaddingSlot, 0, present, present};
    const int row = sum_before(entry.rows, rows);
    const int sample = sum_before(entry.sampled, samples);
    if (present) p.seqs[seq] = entry.begin(p.slots, row);
    for (int i = 0; i < entry.sampled; ++i) {
      p.sample_rows[sample + i] = row + entry.rows - entry.sampled + i;
    }
  }
  return rows;
}

__global__ void __launch_bounds__(kThreads)
    begin_step_kernel(const __grid_constant__ StepParams p) {
  apply_patches(p);
  const int owned_rows = fill_seqs(p);
  __syncthreads();
  for (int row = threadIdx.x; row < p.shape.rows; row += kThreads) {
    if (row >= owned_rows) {
      p.rows[row] = {kPaddingSlot, 0, 0, 0};
      p.sample_rows[row] = row;
      continue;
    }
    const int index =
        p.shape.rows == p.shape.seqs
            ? row
            : find_range(p.shape.seqs, row, [&](int i) { return p.seqs[i].first_row; });
    const SeqInfo seq = p.seqs[index];
    const int position = seq.start + row - seq.first_row;
    const int token = seq.slot == kPaddingSlot ? 0 : p.slots.token(seq.slot, position);
    p.rows[row] = {seq.slot, position, token, index};
  }
}

__global__ void __launch_bounds__(kThreads) adopt_kernel(const __grid_constant__ StepParams p) {
  apply_patches(p);
  __syncthreads();
  for (int row = threadIdx.x; row < p.shape.generating_rows; row += kThreads) {
    const RowInfo info = p.rows[row];
    if (info.slot != kPaddingSlot) p.slots.token(info.slot, info.position) = info.token;
  }
}

void run_alone(Queue& queue, void (*kernel)(StepParams), const StepHeader* header,
               const Batch& batch) {
  queue.barrier();
  queue.launch(
      kernel, {.threads = kThreads},
      StepParams{header, batch.shape, batch.rows, batch.seqs, batch.sample_rows, batch.slots});
  queue.barrier();
}

constexpr int kPromptsAtOnce = 64;

struct NarrowParams {
  Batch whole;
  Batch narrowed;
  int first_seq;
  SeqInfo prompts[kPromptsAtOnce];
};

// A block for each prompt, and a last one for the generating sequences.
__global__ void narrow_kernel(const __grid_constant__ NarrowParams p) {
  const Batch& to = p.narrowed;
  if (blockIdx.x + 1 == gridDim.x) {
    for (int i = threadIdx.x; i < to.shape.generating_rows; i += kThreads)
      to.rows[i] = p.whole.rows[i];
    for (int i = threadIdx.x; i < to.shape.generating_seqs; i += kThreads)
      to.seqs[i] = p.whole.seqs[i];
    return;
  }
  const SeqInfo seq = p.prompts[blockIdx.x];
  const int index = p.first_seq + blockIdx.x;
  if (threadIdx.x == 0) to.seqs[index] = seq;
  for (int i = threadIdx.x; i < seq.rows; i += kThreads) {
    to.rows[seq.first_row + i] = {seq.slot, seq.start + i, to.slots.token(seq.slot, seq.start + i),
                                  index};
  }
}

}  // namespace

void begin_step(Queue& queue, const BeginStepArgs& args) {
  run_alone(queue, begin_step_kernel, args.descriptor, *args.batch);
}

void adopt_step(Queue& queue, const AdoptStepArgs& args) {
  run_alone(queue, adopt_kernel, args.descriptor, *args.batch);
}

void narrow_step(Queue& queue, const NarrowStepArgs& args) {
  NarrowParams params{*args.whole, *args.narrowed, args.narrowed->shape.generating_seqs};
  std::span left = args.narrowed->prompts;
  queue.barrier();
  do {
    const size_t count = std::min<size_t>(left.size(), kPromptsAtOnce);
    std::copy_n(left.begin(), count, params.prompts);
    queue.launch(narrow_kernel, {.grid = dim3(count + 1), .threads = kThreads}, params);
    queue.barrier();
    params.first_seq += static_cast<int>(count);
    left = left.subspan(count);
  } while (!left.empty());
}

}  // namespace plait::cuda
