// Checks attention's shapes and queues its kernels. Contract: ops/attention.h.
#include <algorithm>
#include <numbers>

#include "backends/cuda/attention/runs.h"
#include "backends/cuda/kernels.h"
#include "base/error.h"
#include "base/format.h"

namespace plait::cuda {
namespace {

template <typename T>
attn::Rows<T> rows_of(const Tensor& tensor) {
  return {tensor.row<T>(), tensor.stride};
}

void attend_prompts(Queue& queue, const attn::Params& params, const attn::Runs& runs,
                    std::span<const SeqInfo> prompts) {
  if (queue.hopper()) {
    attn::attend_prompts_wgmma(queue, params, attn::plan_runs(runs, queue, params, prompts));
  } else {
    attn::attend_prompts_mma(queue, params);
  }
}

// As many prompts at a time as scratch holds the widened pages of. It holds any one, and is never
// so small that a launch would leave most of the GPU idle.
void attend_prompts_fp8(Queue& queue, attn::Params params, const attn::Runs& runs,
                        std::span<const SeqInfo> prompts) {
  constexpr int64_t kAmpleBytes = int64_t{256} << 20;
  const int64_t page_bytes =
      int64_t{kPageTokens} * 2 * params.kv_heads * params.head_dim * size_of(DType::kBF16);
  const int64_t longest = params.slots.max_pages;
  const int64_t capacity =
      std::min(std::ssize(prompts) * longest, std::max(longest, kAmpleBytes / page_bytes));
  auto scratch = queue.scratch().scope();
  params.widened = scratch.take_array<std::byte>(capacity * page_bytes);
  while (!prompts.empty()) {
    int count = 0;
    int pages = 0;
    while (count < std::ssize(prompts) && pages + attn::pages_of(prompts[count]) <= capacity) {
      pages += attn::pages_of(prompts[count++]);
    }
    PLAIT_CHECK(count > 0);
    // To these kernels, whatever comes before their prompts is generating.
    StepShape& step = params.step;
    step.seqs = step.generating_seqs + count;
    step.rows = prompts[count - 1].first_row + prompts[count - 1].rows;
    attn::widen_pages(queue, params, pages);
    attend_prompts(queue, params, runs, prompts.first(count));
    step.generating_seqs = step.seqs;
    step.generating_rows = step.rows;
    prompts = prompts.subspan(count);
  }
}

}  // namespace

void attn::check_supported(const AttentionArgs& args) {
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

void attention(Queue& queue, const AttentionArgs& args) {
  attn::check_supported(args);
  const Batch& batch = *args.batch;
  const bool fp8 = args.shape.cache_dtype == DType::kF8E4M3;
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
                            .scale_log2 = args.scale * std::numbers::log2e_v<float>,
                            .fp8 = fp8,
                            .cache_scales = fp8 ? args.cache_scales : nullptr,
                            .mask = args.mask};
  PLAIT_CHECK(!fp8 || args.mask.first + args.mask.window == 0);
  attn::store_rows(queue, params);
  if (args.q.empty()) return;
  attn::attend_generating(queue, params);
  if (batch.prompts.empty()) return;
  auto scratch = queue.scratch().scope();
  const attn::Runs runs = attn::take_runs(scratch, queue, params);
  if (fp8) {
    attend_prompts_fp8(queue, params, runs, batch.prompts);
  } else {
    attend_prompts(queue, params, runs, batch.prompts);
  }
}

}  // namespace plait::cuda
