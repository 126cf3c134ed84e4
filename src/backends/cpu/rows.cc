#include <algorithm>

#include "backends/cpu/ops.h"
#include "backends/cpu/panels.h"

namespace plait::cpu {

void embed(const Context& context, const EmbedArgs& args) {
  const MatrixShape& shape = args.table->shape;
  PLAIT_CHECK(shape.format == WeightFormat::kBF16 && !shape.gated && shape.cols == args.out.cols);
  if (context.scratch.measuring()) return;
  context.for_runs(args.out.rows, kRowsPerTask, [&](int first, int end, int /*thread*/) {
    for (int r = first; r < end; ++r) {
      const int token = args.batch->rows[r].token - args.first_token;
      if (token >= 0 && token < shape.rows) {
        unpack_row(context.kernels, *args.table, token, args.out.row<uint16_t>(r));
      } else {
        std::fill_n(args.out.row<uint16_t>(r), shape.cols, 0);
      }
    }
  });
}

void gather_rows(const Context& context, const GatherRowsArgs& args) {
  if (context.scratch.measuring()) return;
  for (int r = 0; r < args.out.rows; ++r) {
    std::copy_n(args.x.row<uint16_t>(args.rows != nullptr ? args.rows[r] : r), args.x.cols,
                args.out.row<uint16_t>(r));
  }
}

void rms_norm(const Context& context, const RmsNormArgs& args) {
  if (context.scratch.measuring()) return;
  context.for_runs(args.x.rows, kRowsPerTask, [&](int first, int end, int /*thread*/) {
    for (int r = first; r < end; ++r) {
      context.kernels.rms_norm(args.x.row<uint16_t>(r), args.x.cols, args.norm,
                               args.out.row<uint16_t>(r));
    }
  });
}

}  // namespace plait::cpu
