// Checks attention's shapes and queues its kernels. Contract: ops/attention.h.
#include <numbers>

#include "backends/cuda/attention/launch.h"
#include "backends/cuda/kernels.h"
#include "base/error.h"
#include "base/format.h"

namespace plait::cuda {
namespace {

void check_supported(const AttentionArgs& args) {
  const AttentionShape& shape = args.shape;
  PLAIT_CHECK(shape.kv_heads > 0 && shape.heads % shape.kv_heads == 0);
  PLAIT_CHECK(2 * args.rope.pairs <= shape.head_dim && args.scale > 0);
  if (shape.head_dim != 64 && shape.head_dim != 128 && shape.head_dim != 256) {
    throw ConfigError(
        str("The CUDA back end has attention for head_dim 64, 128 and 256, but this model's is {}. "
            "Run it with --device cpu.",
            shape.head_dim));
  }
  if (args.rope.pairs % attn::kPairsPerLane != 0) {
    throw ConfigError(
        str("The CUDA back end rotates a multiple of {} dimensions of each head, but this model "
            "rotates {}. Run it with --device cpu.",
            2 * attn::kPairsPerLane, 2 * args.rope.pairs));
  }
}

template <typename T>
attn::Rows<T> rows_of(const Tensor& tensor) {
  return {tensor.row<T>(), tensor.stride};
}

}  // namespace

void attention(Queue& queue, const AttentionArgs& args) {
  check_supported(args);
  const Batch& batch = *args.batch;
  const attn::Params params{.rows = batch.rows,
                            .seqs = batch.seqs,
                            .step = batch.shape,
                            .slots = batch.slots,
                            .cache = args.cache,
                            .q = rows_of<const uint16_t>(args.q),
                            .k = rows_of<const uint16_t>(args.k),
                            .v = rows_of<const uint16_t>(args.v),
                            .out = rows_of<uint16_t>(args.out),
                            .q_norm = args.q_norm,
                            .k_norm = args.k_norm,
                            .rope = args.rope,
                            .head_dim = args.shape.head_dim,
                            .kv_heads = args.shape.kv_heads,
                            .group = args.shape.heads / args.shape.kv_heads,
                            .gated = args.shape.gated,
                            .scale_log2 = args.scale * std::numbers::log2e_v<float>};
  attn::store_rows(queue, params);
  attn::attend_generating(queue, params);
  if (queue.hopper()) {
    attn::attend_prompts_wgmma(queue, params);
  } else {
    attn::attend_prompts_mma(queue, params);
  }
}

}  // namespace plait::cuda
