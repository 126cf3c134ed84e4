// Writes the keys and values of rows that do not store their own to their pages.
// Work      kDim / 8 lanes for each (row, KV head).
// Roofline  Each byte is read once and written once.
#include "backends/cuda/attention/fp8.cuh"

namespace plait::cuda::attn {
namespace {

constexpr int kThreads = 256;

template <int kDim, bool kFp8>
__global__ void __launch_bounds__(kThreads) store_kernel(const __grid_constant__ Params p) {
  using Lane = HeadLane<kDim>;
  using Format = CacheFormat<kDim, kFp8>;
  allow_next();
  const int piece = threadIdx.x % Lane::kLanes;
  const int item = blockIdx.x * (kThreads / Lane::kLanes) + threadIdx.x / Lane::kLanes;
  const int wanted_row = p.first_stored_row() + item / p.kv_heads;
  const int row = min(wanted_row, p.step.rows - 1);  // Spare lanes still join the shuffles.
  const int kv_head = item % p.kv_heads;

  const RowInfo info = p.rows[row];
  const SeqInfo seq = p.seqs[info.seq];
  const bool padding = info.slot == kPaddingSlot;
  std::byte* keys =
      Format::Layout::keys(p, padding ? 0 : info.slot, info.position / kPageTokens, kv_head);
  std::byte* values = keys + Format::Layout::kBytes;
  const Lane lane(p.rope, piece);
  const auto weights = lane.weights(p.k_norm);
  const auto rotation = lane.rotation(info.position);
  const float key_scale = p.key_scale(kv_head);
  const float value_scale = p.value_scale(kv_head);

  wait_for_previous();
  const uint4 value = Format::gather_value(p.v[row] + kv_head * kDim, piece);
  const uint4 key = Lane::prepare(lane.load(p.k[row] + kv_head * kDim), weights, rotation);
  if (wanted_row != row || padding) return;
  const int token = info.position % kPageTokens;
  Format::store_key(keys, token, lane, Format::encode(key, key_scale));
  Format::store_value(values, token, piece, Format::encode(value, value_scale));

  // The prompt kernels multiply whole tiles, and a probability of zero does not cancel a NaN.
  // FP8 pages get their zeros when they are widened.
  if (!kFp8 && row >= p.step.generating_rows && row == seq.first_row + seq.rows - 1) {
    for (int rest = token + 1; rest < kPageTokens; ++rest) {
      Format::store_value(values, rest, piece, uint4{});
    }
  }
}

}  // namespace

void store_rows(Queue& queue, const Params& params) {
  const int items = (params.step.rows - params.first_stored_row()) * params.kv_heads;
  const int items_per_block = kThreads / (params.head_dim / kPieceDims);
  with_format(params, [&](auto dim, auto fp8) {
    queue.launch(store_kernel<dim, fp8>,
                 {.grid = dim3(ceil_div(items, items_per_block)), .threads = kThreads}, params);
  });
}

}  // namespace plait::cuda::attn
