// The ops in which each element of the output is a work-item's own.
#include "backends/xpu/sycl/kernels.h"
#include "backends/xpu/sycl/products/panels.h"
#include "backends/xpu/sycl/queue.h"

namespace plait::xpu {
namespace {

using Eight = Chunk<uint16_t>;

}  // namespace

void embed(Queue& queue, const EmbedArgs& args) {
  const Panels table(*args.table);
  const int tokens = args.table->shape.rows;
  queue.for_each(args.out.rows, args.out.cols / 2, [=, rows = args.batch->rows](int row, int word) {
    const int token = rows[row].token - args.first_token;
    const uint32_t pair = token >= 0 && token < tokens ? table.word(0, token, word) : 0;
    uint16_t* out = args.out.row<uint16_t>(row) + 2 * word;
    out[0] = static_cast<uint16_t>(pair);
    out[1] = static_cast<uint16_t>(pair >> 16);
  });
}

void gather_rows(Queue& queue, const GatherRowsArgs& args) {
  queue.for_each(args.out.rows, args.out.cols, [=](int row, int col) {
    args.out.row<uint16_t>(row)[col] =
        args.x.row<uint16_t>(args.rows != nullptr ? args.rows[row] : row)[col];
  });
}

void copy_stack(Queue& queue, const CopyStackArgs& args) {
  const auto words_in = [&](int cols) {
    return static_cast<int>(cols * size_of(args.to.first.dtype) / 4);
  };
  const int words = words_in(args.to.first.cols);
  const int all = (args.to.count - 1) * words + words_in(args.last_cols);
  queue.for_each(args.to.first.rows, all, [=](int row, int i) {
    args.to[i / words].row<uint32_t>(row)[i % words] =
        args.from[i / words].row<uint32_t>(row)[i % words];
  });
}

void sum_stack(Queue& queue, const SumStackArgs& args) {
  queue.for_each(args.out.rows, args.out.cols / 8, [=](int row, int chunk) {
    std::array<float, 8> sums{};
    for (int part = 0; part < args.parts.count + (args.accumulate ? 1 : 0); ++part) {
      const Eight x =
          (part < args.parts.count ? args.parts[part] : args.out).row<Eight>(row)[chunk];
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] += bf16_to_float(x[i]);
    }
    Eight out;
#pragma unroll
    for (int i = 0; i < 8; ++i) out[i] = float_to_bf16(sums[i]);
    args.out.row<Eight>(row)[chunk] = out;
  });
}

// The state is read by one kernel and written by the next, since a row may take the entry that an
// earlier one reads.
void shift_rows(Queue& queue, const ShiftRowsArgs& args) {
  const Batch batch = *args.batch;
  queue.for_each(batch.shape.rows, args.shape.width, [=](int row, int col) {
    const RowInfo info = batch.rows[row];
    uint16_t value = 0;
    if (info.position > 0) {
      value = info.position == batch.seqs[info.seq].start
                  ? args.entry(batch.slots, info.slot, info.position - 1)[col]
                  : args.x.row<uint16_t>(row - 1)[col];
    }
    args.out.row<uint16_t>(row)[col] = value;
  });
  queue.for_each(args.x.rows, args.shape.width, [=](int row, int col) {
    const RowInfo info = batch.rows[row];
    if (info.slot == kPaddingSlot || !args.keeps(batch.seqs[info.seq], info.position)) return;
    args.entry(batch.slots, info.slot, info.position)[col] = args.x.row<uint16_t>(row)[col];
  });
}

void block_conv(Queue& queue, const BlockConvArgs& args) {
  queue.for_each(args.x.rows, args.x.cols, [=, batch = *args.batch](int row, int col) {
    const RowInfo info = batch.rows[row];
    const int before = info.slot == kPaddingSlot ? 0 : row - batch.seqs[info.seq].first_row;
    float sum = 0;
    for (int tap = 0; tap < std::min(args.taps, before + 1); ++tap) {
      const int at = tap * args.x.cols + col;
      sum += (args.base[at] + bf16_to_float(args.delta.row<uint16_t>(row)[at / args.group])) *
             bf16_to_float(args.x.row<uint16_t>(row - tap)[col]);
    }
    uint16_t& out = args.out.row<uint16_t>(row)[col];
    out = float_to_bf16(args.accumulate ? bf16_to_float(out) + sum : sum);
  });
}

void spread_logits(Queue& queue, const SpreadLogitsArgs& args) {
  queue.for_each(args.out.rows, args.out.cols, [=](int row, int token) {
    const int32_t source = args.sources[token];
    args.out.row<float>(row)[token] = source < 0 ? -INFINITY : args.x.row<float>(row)[source];
  });
}

void add_logits(Queue& queue, const AddLogitsArgs& args) {
  queue.for_each(args.out.rows, args.out.cols, [=](int row, int token) {
    args.out.row<float>(row)[token] += args.x.row<float>(row)[token];
  });
}

}  // namespace plait::xpu
