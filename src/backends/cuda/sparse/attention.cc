#include "backends/cuda/sparse/attention.h"

#include "backends/cuda/kernels.h"

namespace plait::cuda {

void sparse_attention(Queue& queue, const SparseAttentionArgs& args) {
  using namespace sparse;
  const Batch& batch = *args.batch;
  PLAIT_CHECK(args.selection.cols == 0 ||
              args.records.format.packed() == args.ring.format.packed());
  auto scope = queue.scratch().scope();
  const Windows windows{
      args, batch,
      scope.take_array<std::byte>(size_t{1} * args.kv.rows * args.ring.format.bytes())};
  make_entries(queue, windows);
  if (!args.q.empty()) {
    const Attention attention{windows, args.q.cols / kLatentWidth,
                              batch.prompts.empty() ? args.q.rows : batch.shape.generating_rows};
    const bool wide = queue.hopper() && attention.heads > kMmaHeads;
    attend_generating(queue, attention);
    (wide ? attend_prompts_wgmma : attend_prompts_mma)(queue, attention);
  }
  keep_entries(queue, windows);
}

}  // namespace plait::cuda
