#include "backends/xpu/sycl/products/inputs.h"

#include "backends/xpu/sycl/kernels.h"

namespace plait::xpu {
namespace {

void prepare(Queue& queue, const Preparing& work) {
  queue.launch({work.rows()}, sub_groups_for(work.x.cols),
               [=](Thread thread) { work.run(thread, thread.x()); });
}

}  // namespace

void rms_norm(Queue& queue, const RmsNormArgs& args) {
  prepare(queue, {.x = args.x, .norm = args.norm, .plain = args.out});
}

Prepared Inputs::prepared_for(const MatrixShape& shape) {
  const bool normalizes = source_.norm.weight != nullptr;
  const auto take = [&](int cols, DType dtype) { return scope_.take(source_.rows(), cols, dtype); };
  Preparing work = source_;
  if (!shape.quantizes_input()) {
    if (!normalizes && work.factors.empty() && work.x.cols % kStep == 0) return {work.x};
    if (plain_.empty()) {
      plain_ = work.aim_at(shape, take).values;
      prepare(queue_, work);
    }
    return {plain_};
  }

  for (const auto& [other, prepared] : quantized_) {
    if (other.format == shape.format && other.input == shape.input) return prepared;
  }
  // Normalised rows cost next to nothing more, and a router or a small projection may want them.
  if (normalizes && plain_.empty()) plain_ = work.aim_at({}, take).values;
  quantized_.emplace_back(shape, work.aim_at(shape, take));
  prepare(queue_, work);
  return work.quantized;
}

}  // namespace plait::xpu
