// A task is some heads of one row. Y passes once, in order, through a running softmax.
#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "ops/host/rows.h"
#include "ops/host_backend.h"

namespace plait {
namespace {

using namespace host;

constexpr int kTaskHeads = 8;

// The window's entries: the step's own rows, and the rings for what came before.
struct Windows {
  const SparseAttentionArgs& args;
  std::byte* fresh;

  std::byte* of_row(int row) const { return fresh + int64_t{row} * args.ring.format.bytes(); }

  const std::byte* at(const SeqInfo& seq, int position) const {
    return position >= seq.start ? of_row(seq.first_row + position - seq.start)
                                 : args.ring.entry(args.batch->slots, seq.slot, position);
  }

  void keep(const SeqInfo& seq, int end, int slot) const {
    for (int position = args.kept_at(seq, end).first; position < end; ++position) {
      std::memmove(args.ring.entry(args.batch->slots, slot, position), at(seq, position),
                   args.ring.format.bytes());
    }
  }
};

void attend(const Windows& windows, int row, int first_head, int heads, float* memory) {
  const SparseAttentionArgs& args = windows.args;
  const RowInfo& info = args.batch->rows[row];
  const SeqInfo& seq = args.batch->seqs[info.seq];
  const auto own = [&](const Tensor& all) {
    return all.col_range(first_head * kLatentWidth, heads * kLatentWidth);
  };
  const Floats q = read_row(own(args.q), row, memory);
  turn(q, kLatentWidth, args.frequencies, info.position);
  round_to(args.q.dtype, q);

  const Floats out(memory + q.size(), q.size());
  std::ranges::fill(out, 0);
  std::array<float, kTaskHeads> peaks;
  std::array<float, kTaskHeads> totals;
  std::copy_n(args.sinks + first_head, heads, peaks.begin());
  totals.fill(1);
  const auto take = [&](const EntryFormat& format, const std::byte* entry) {
    std::array<float, kLatentWidth> y;
    format.decode(entry, y.data());
    for (int head = 0; head < heads; ++head) {
      const Floats sums = out.subspan(head * kLatentWidth, kLatentWidth);
      const float score =
          dot(&q[head * kLatentWidth], y.data(), kLatentWidth) / std::sqrt(float{kLatentWidth});
      if (score > peaks[head]) {
        const float shrink = std::exp(std::exchange(peaks[head], score) - score);
        totals[head] *= shrink;
        for (float& sum : sums) sum *= shrink;
      }
      const float mass = std::exp(score - peaks[head]);
      totals[head] += mass;
      add_scaled(sums.data(), y.data(), mass, kLatentWidth);
    }
  };

  const auto [first, end] = args.window_of(info, seq);
  const Deal& deal = args.records.deal;
  for (int position = first; position < end; ++position) {
    if (deal.owns(position)) take(args.ring.format, windows.at(seq, position));
  }
  for (const int32_t entry : std::span(args.selection.row<int32_t>(row), args.selection.cols)) {
    if (entry == kNoEntry || info.slot == kPaddingSlot) break;
    if (!deal.owns(entry)) continue;
    take(args.records.format, args.records.entry(args.batch->slots, info.slot, deal.local(entry)));
  }
  for (int head = 0; head < heads && !args.log_masses.empty(); ++head)
    args.log_masses.row<float>(row)[first_head + head] = peaks[head] + std::log(totals[head]);
  for (size_t i = 0; i < out.size(); ++i) out[i] /= totals[i / kLatentWidth];
  turn(out, kLatentWidth, args.frequencies, -info.position);
  write_row(own(args.out), row, out, f8_if(args.rounds));
}

}  // namespace

void HostBackend::sparse_attention(const SparseAttentionArgs& args) {
  const Batch& batch = *args.batch;
  const int rows = args.kv.rows;
  auto scope = scratch().scope();
  const Windows windows{args,
                        scope.take_array<std::byte>(size_t{1} * rows * args.ring.format.bytes())};
  for_each(pool(), scratch(), rows, kLatentWidth, [&](int row, float* memory) {
    const Floats u = read_row(args.kv, row, memory);
    normalize(u, args.kv_norm);
    turn(u, kLatentWidth, args.frequencies, batch.rows[row].position);
    args.ring.format.encode(u.data(), windows.of_row(row));
  });

  const int heads = args.q.cols / kLatentWidth;
  const int shares = ceil_div(heads, kTaskHeads);
  for_each(pool(), scratch(), rows * shares, 2 * kTaskHeads * kLatentWidth,
           [&](int task, float* memory) {
             const int first = task % shares * kTaskHeads;
             attend(windows, task / shares, first, std::min(kTaskHeads, heads - first), memory);
           });

  if (args.whole_block || scratch().measuring()) return;
  for (const auto& [row, slot] : batch.snapshots) {
    windows.keep(batch.seqs[batch.rows[row].seq], batch.rows[row].position + 1, slot);
  }
  for (const SeqInfo& seq : std::span(batch.seqs, batch.shape.seqs)) {
    if (seq.slot != kPaddingSlot) windows.keep(seq, seq.start + seq.rows, seq.slot);
  }
}

}  // namespace plait
