// A task is one row. The rank's keys pass once, in order, through a running softmax for each head.
#include <algorithm>
#include <utility>

#include "ops/host/rows.h"
#include "ops/host_backend.h"

namespace plait {
namespace {

using namespace host;

// Steps 1 and 2 of ops/attention.h, for one head.
void position_head(Floats x, const Norm& norm, const Rope& rope, int position) {
  normalize(x, norm);
  for (int i = 0; i < rope.pairs; ++i) {
    const float angle = static_cast<float>(position) * rope.frequencies[i];
    const float cos = std::cos(angle) * rope.magnitude;
    const float sin = std::sin(angle) * rope.magnitude;
    const float low = x[i];
    x[i] = low * cos - x[i + rope.pairs] * sin;
    x[i + rope.pairs] = low * sin + x[i + rope.pairs] * cos;
  }
  round_to(DType::kBF16, x);
}

void store(const PartialAttentionArgs& args, int row, float* memory) {
  const AttentionArgs& whole = args.whole;
  const RowInfo& info = whole.batch->rows[row];
  if (info.slot == kPaddingSlot || !args.deal.owns(info.position)) return;
  std::byte* to = args.entry(whole.batch->slots, info.slot, args.deal.local(info.position));
  for (int kind = 0; kind < 2; ++kind, to += args.vector_bytes()) {
    const Floats x = read_row(kind == 0 ? whole.k : whole.v, row, memory);
    if (kind == 0) position_head(x, whole.k_norm, whole.rope, info.position);
    if (args.fp8()) {
      const float factor = 1 / args.scale(kind);
      std::ranges::transform(x, to, [&](float v) { return std::byte{float_to_e4m3(v * factor)}; });
    } else {
      write_row(Tensor::dense(to, DType::kBF16, 1, whole.shape.head_dim), 0, x);
    }
  }
}

// `memory` has room for q, the results, a key, a value, and two floats for each head.
void attend(const PartialAttentionArgs& args, int row, float* memory) {
  const AttentionArgs& whole = args.whole;
  const Batch& batch = *whole.batch;
  const RowInfo& info = batch.rows[row];
  const int heads = whole.shape.heads;
  const int dim = whole.shape.head_dim;
  const auto take = [&](int count) { return Floats(std::exchange(memory, memory + count), count); };
  const Floats q = take(heads * dim);
  const Floats out = take(heads * dim);
  const Floats entry = take(2 * dim);
  const Floats peaks = take(heads);
  const Floats totals = take(heads);
  for (int head = 0; head < heads; ++head) {
    const Tensor own = whole.q.col_range(head * (whole.q.cols / heads), dim);
    position_head(read_row(own, row, &q[head * dim]), whole.q_norm, whole.rope, info.position);
  }
  std::ranges::fill(out, 0);
  std::ranges::fill(peaks, -INFINITY);
  std::ranges::fill(totals, 0);

  const bool padding = info.slot == kPaddingSlot;
  const int end = padding ? 0 : args.deal.count(whole.mask.last_seen(info, batch.seqs) + 1);
  const float scale = whole.scale * args.scale(0);
  for (int own = args.deal.count(whole.mask.first_seen(info.position)); own < end; ++own) {
    std::byte* stored = args.entry(batch.slots, info.slot, own);
    if (args.fp8()) {
      for (int i = 0; i < 2 * dim; ++i) entry[i] = e4m3_to_float(static_cast<uint8_t>(stored[i]));
    } else {
      read_row(Tensor::dense(stored, DType::kBF16, 1, 2 * dim), 0, entry.data());
    }
    for (int head = 0; head < heads; ++head) {
      const Floats sums = out.subspan(head * dim, dim);
      const float score = scale * dot(&q[head * dim], entry.data(), dim);
      if (score > peaks[head]) {
        const float shrink = std::exp(std::exchange(peaks[head], score) - score);
        totals[head] *= shrink;
        for (float& sum : sums) sum *= shrink;
      }
      const float mass = std::exp(score - peaks[head]);
      totals[head] += mass;
      add_scaled(sums.data(), &entry[dim], mass, dim);
    }
  }
  for (int head = 0; head < heads; ++head) {
    const float factor = args.scale(1) / std::max(totals[head], 1.0F);
    for (float& sum : out.subspan(head * dim, dim)) sum *= factor;
    args.log_masses.row<float>(row)[head] = peaks[head] + std::log(totals[head]);
  }
  write_row(whole.out, row, out);
}

}  // namespace

void HostBackend::partial_attention(const PartialAttentionArgs& args) {
  const AttentionShape& shape = args.whole.shape;
  const int rows = args.whole.k.rows;
  PLAIT_CHECK(shape.kv_heads == 1);
  for_each(pool(), scratch(), rows, shape.head_dim,
           [&](int row, float* memory) { store(args, row, memory); });
  if (args.whole.q.empty()) return;
  for_each(pool(), scratch(), rows, size_t{2} * (shape.heads + 1) * (shape.head_dim + 1),
           [&](int row, float* memory) { attend(args, row, memory); });
}

}  // namespace plait
