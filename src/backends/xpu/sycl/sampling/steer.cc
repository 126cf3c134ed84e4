// Contract: ops/steer.h. Masks take a work-item for each token, and the rest a work-group a row.
#include "backends/xpu/sycl/kernels.h"
#include "backends/xpu/sycl/queue.h"

namespace plait::xpu {

void steer(Queue& queue, const SteerArgs& args) {
  using Counter = sycl::atomic_ref<int32_t, sycl::memory_order::relaxed, sycl::memory_scope::device,
                                   sycl::access::address_space::global_space>;
  const Batch batch = *args.batch;
  auto scope = queue.scratch().scope();
  // For the history's tokens: one more than the times generated, and 0 once they are penalised.
  const Tensor seen = scope.take(args.logits.rows, args.logits.cols, DType::kI32);

  queue.for_each(batch.shape.samples, args.logits.cols, [=](int i, int token) {
    if (batch.rows[batch.sample_rows[i]].slot == kPaddingSlot) return;
    const SteeringRow row = args.table[i];
    const MaskKind mask = row.steering.mask;
    const bool allowed = mask == MaskKind::kNone || (row.mask[token / 32] >> token % 32 & 1) != 0;
    float& logit = args.logits.row<float>(i)[token];
    if (!allowed && mask == MaskKind::kGrammar) logit = -INFINITY;
    args.out.row<float>(i)[token] = allowed ? logit + 0.0F : -INFINITY;
  });

  queue.launch({batch.shape.samples}, kMostSubGroups, [=](Thread thread) {
    const RowInfo info = batch.rows[batch.sample_rows[thread.x()]];
    if (info.slot == kPaddingSlot) return;
    const SteeringRow row = args.table[thread.x()];
    const Steering steering = row.steering;
    float* out = args.out.row<float>(thread.x());
    for (int i = thread.index(); i < steering.bias_count; i += thread.count())
      out[row.biases[i].token] += row.biases[i].bias;
    if (!steering.penalizes()) return;

    const auto for_history = [&](int first, const auto& body) {
      thread.barrier();
      for (int i = first + thread.index(); i <= info.position; i += thread.count()) {
        const int32_t token = batch.slots.token(info.slot, i);
        body(Counter(seen.row<int32_t>(thread.x())[token]), out[token]);
      }
    };
    for_history(0, [](const Counter& counter, float&) { counter.store(1); });
    for_history(steering.prompt_length, [](const Counter& counter, float&) { ++counter; });
    for_history(0, [&](const Counter& counter, float& logit) {
      const int32_t count = counter.exchange(0);
      if (count > 0) logit = steering.penalized(logit, count - 1);
    });
  });
}

}  // namespace plait::xpu
