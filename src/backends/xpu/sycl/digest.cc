// The op of ops/digest.h: a work-group for each item. It is the only kernel that needs FP64.
#include "backends/xpu/sycl/kernels.h"
#include "backends/xpu/sycl/queue.h"

namespace plait::xpu {

void digest(Queue& queue, const DigestArgs& args) {
  queue.launch({args.x.rows}, kMostSubGroups, [=](Thread thread) {
    const int position = args.position(thread.x());
    DigestSum own;
    if (position != kNoPosition)
      own = args.sum(thread.x(), position, thread.index(), thread.count());
    const auto total = [&](auto value) {
      return sycl::reduce_over_group(thread.group(), value, sycl::plus<decltype(value)>());
    };
    const DigestSum all{total(own.hash),
                        total(own.squares),
                        total(own.sketch),
                        -thread.max_group(-own.least),
                        thread.max_group(own.greatest),
                        total(own.non_finite)};
    if (thread.index() == 0) args.out[thread.x()] = all.finish(position);
  });
}

}  // namespace plait::xpu
