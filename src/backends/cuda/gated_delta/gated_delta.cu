// Gated DeltaNet: checks the arguments, and gives each kind of row to its kernels.
#include <algorithm>
#include <string>

#include "backends/cuda/gated_delta/layer.cuh"
#include "backends/cuda/kernels.h"

namespace plait::cuda {
namespace {

using delta::Layer;

constexpr int kWindowThreads = 128;
constexpr int kWindowChannels = 8 * kWindowThreads;

struct WindowParams {
  Layer layer;
  int first_seq;
  int generating_seqs;
};

// Runs when all readers of the old windows have finished.
__global__ void __launch_bounds__(kWindowThreads) save_windows_kernel(const WindowParams p) {
  allow_next();
  const int index = p.first_seq + blockIdx.x;
  const SeqInfo seq = p.layer.seqs[index];
  const int channel = blockIdx.y * kWindowChannels + 8 * threadIdx.x;
  wait_for_previous();
  if ((index < p.generating_seqs && p.layer.window_has_room(seq)) ||
      channel >= p.layer.shape.channels())
    return;

  const delta::Rows window = p.layer.window(seq.slot);
  for (int row = max(seq.rows - (kConvTaps - 1), 0); row < seq.rows; ++row) {
    *reinterpret_cast<uint4*>(window[p.layer.window_entry(seq.start + row)] + channel) =
        *reinterpret_cast<const uint4*>(p.layer.qkv[seq.first_row + row] + channel);
  }
}

void check_shape(const GatedDeltaShape& shape) {
  const auto has_kernel = [](int dim) { return dim == 64 || dim == 128; };
  if (!has_kernel(shape.key_dim) || !has_kernel(shape.value_dim)) {
    throw ConfigError("The CUDA back end runs Gated DeltaNet heads of 64 or 128 dimensions, but " +
                      ("this model's keys have " + std::to_string(shape.key_dim)) +
                      " and its values " + std::to_string(shape.value_dim) +
                      ". Run it with --device cpu.");
  }
  PLAIT_CHECK(shape.key_heads > 0 && shape.value_heads % shape.key_heads == 0);
}

delta::Rows rows_of(const Tensor& tensor) { return {tensor.row<uint16_t>(), tensor.stride}; }

delta::Rows aligned_rows_of(const Tensor& tensor) {
  PLAIT_CHECK(reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 && tensor.stride % 8 == 0);
  return rows_of(tensor);
}

}  // namespace

void gated_delta(Queue& queue, const GatedDeltaArgs& args) {
  check_shape(args.shape);
  const Batch& batch = *args.batch;
  const StepShape& step = batch.shape;
  const Layer layer{.shape = args.shape,
                    .qkv = aligned_rows_of(args.qkv),
                    .z = aligned_rows_of(args.z),
                    .b = rows_of(args.b),
                    .a = rows_of(args.a),
                    .out = aligned_rows_of(args.out),
                    .conv_weight = reinterpret_cast<const float4*>(args.conv_weight),
                    .a_log = args.a_log,
                    .dt_bias = args.dt_bias,
                    .norm = args.norm,
                    .seqs = batch.seqs,
                    .slots = batch.slots,
                    .conv_window = args.conv_window,
                    .matrices = args.matrices,
                    .heads_per_key = args.shape.value_heads / args.shape.key_heads,
                    .window_entries = args.shape.window_entries()};
  delta::run_recurrence(queue, layer, step);
  delta::run_prompts(queue, layer, batch);

  const int first_seq = step.replays() ? 0 : step.generating_seqs;
  const dim3 grid(step.seqs - first_seq, ceil_div(args.shape.channels(), kWindowChannels));
  queue.launch(save_windows_kernel, {.grid = grid, .threads = kWindowThreads},
               WindowParams{layer, first_seq, step.generating_seqs});
}

}  // namespace plait::cuda
