// A task is one row of logits.
#include <algorithm>
#include <cmath>

#include "backends/cpu/ops.h"

namespace plait::cpu {
namespace {

// `seen` is room for a word for each token.
void steer_row(const SteeringRow& row, std::span<const int32_t> history, std::span<float> logits,
               float* out, uint32_t* seen) {
  const Steering& steering = row.steering;
  for (size_t token = 0; token < logits.size(); ++token) {
    const bool allowed =
        steering.mask == MaskKind::kNone || (row.mask[token / 32] >> token % 32 & 1) != 0;
    if (!allowed && steering.mask == MaskKind::kGrammar) logits[token] = -INFINITY;
    out[token] = allowed ? logits[token] + 0.0F : -INFINITY;
  }
  for (const auto [token, bias] : std::span(row.biases, steering.bias_count)) out[token] += bias;
  if (!steering.penalizes()) return;

  // One more than the times generated, and 0 once the token has had its penalty.
  for (const int32_t token : history) seen[token] = 1;
  for (size_t i = steering.prompt_length; i < history.size(); ++i) ++seen[history[i]];
  for (const int32_t token : history) {
    if (seen[token] > 0) out[token] = steering.penalized(out[token], seen[token] - 1);
    seen[token] = 0;
  }
}

}  // namespace

void steer(const Context& context, const SteerArgs& args) {
  const size_t vocabulary = args.logits.cols;
  auto scope = context.scratch.scope();
  const PerThread<uint32_t> seen(context, scope, vocabulary);
  if (context.scratch.measuring()) return;
  const Batch& batch = *args.batch;
  context.pool.run(batch.shape.samples, [&](int i, int thread) {
    const RowInfo& row = batch.rows[batch.sample_rows[i]];
    if (row.slot == kPaddingSlot) return;
    steer_row(args.table[i], std::span(&batch.slots.token(row.slot, 0), row.position + 1),
              {args.logits.row<float>(i), vocabulary}, args.out.row<float>(i), seen[thread]);
  });
}

}  // namespace plait::cpu
