// A page holds, for each position and KV head, the key and then the value.
#include <algorithm>
#include <numeric>

#include "backends/reference/arithmetic.h"
#include "backends/reference/ops.h"

namespace plait::reference {
namespace {

// One KV head's key or value at one position.
class Entry {
 public:
  enum Kind : uint8_t { kKey, kValue };

  Entry(const AttentionArgs& args, int slot, int position, int kv_head, Kind kind)
      : fp8_(args.shape.cache_dtype == DType::kF8E4M3) {
    const AttentionShape& shape = args.shape;
    const int index = (position % kPageTokens * shape.kv_heads + kv_head) * 2 + kind;
    data_ = args.batch->slots.page(args.cache, slot, position / kPageTokens) +
            size_of(shape.cache_dtype) * index * shape.head_dim;
    if (args.cache_scales != nullptr) scale_ = args.cache_scales[kind * shape.kv_heads + kv_head];
  }

  double operator[](int i) const {
    if (!fp8_) return bf16_to_float(reinterpret_cast<const uint16_t*>(data_)[i]);
    return double{scale_} * e4m3_to_float(static_cast<uint8_t>(data_[i]));
  }

  // Step 3. The values are BF16 already.
  void store(const Vector& values) const {
    for (size_t i = 0; i < values.size(); ++i) {
      const auto value = static_cast<float>(values[i]);
      if (fp8_) {
        data_[i] = std::byte{float_to_e4m3(value * (1 / scale_))};
      } else {
        reinterpret_cast<uint16_t*>(data_)[i] = float_to_bf16(value);
      }
    }
  }

 private:
  bool fp8_;
  std::byte* data_;
  float scale_ = 1;
};

// Steps 1 and 2, for one head of q or k.
Vector positioned(Vector x, const Norm& norm, const Rope& rope, int position) {
  if (norm.weight != nullptr) x = normalized(std::move(x), norm);
  for (int i = 0; i < rope.pairs; ++i) {
    const double angle = static_cast<float>(position) * rope.frequencies[i];
    const double first = x[i];
    const double second = x[i + rope.pairs];
    x[i] = (first * std::cos(angle) - second * std::sin(angle)) * rope.magnitude;
    x[i + rope.pairs] = (first * std::sin(angle) + second * std::cos(angle)) * rope.magnitude;
  }
  return rounded_to_bf16(std::move(x));
}

void store(const AttentionArgs& args, int row) {
  const RowInfo& info = args.batch->rows[row];
  if (info.slot == kPaddingSlot) return;
  const int dim = args.shape.head_dim;
  const Vector keys = read_row(args.k, row);
  const Vector values = read_row(args.v, row);
  for (int head = 0; head < args.shape.kv_heads; ++head) {
    const Vector k =
        positioned(slice(keys, head * dim, dim), args.k_norm, args.rope, info.position);
    Entry(args, info.slot, info.position, head, Entry::kKey).store(k);
    Entry(args, info.slot, info.position, head, Entry::kValue)
        .store(slice(values, head * dim, dim));
  }
}

// Steps 4 and 5, for one query head.
Vector attend(const AttentionArgs& args, int row, int head) {
  const RowInfo& info = args.batch->rows[row];
  const int dim = args.shape.head_dim;
  if (info.slot == kPaddingSlot) return Vector(dim);
  const int kv_head = head / (args.shape.heads / args.shape.kv_heads);
  const int width = args.shape.gated ? 2 * dim : dim;
  const Vector input = read_row(args.q.col_range(head * width, width), row);
  const Vector q = positioned(slice(input, 0, dim), args.q_norm, args.rope, info.position);

  const int first = args.mask.first_seen(info.position);
  const int last = args.mask.last_seen(info, args.batch->seqs);
  Vector scores(last + 1, -INFINITY);
  for (int position = first; position <= last; ++position) {
    const Entry k(args, info.slot, position, kv_head, Entry::kKey);
    double sum = 0;
    for (int i = 0; i < dim; ++i) sum += q[i] * k[i];
    scores[position] = args.scale * sum;
  }
  const double best = std::ranges::max(scores);
  double total = 0;
  Vector o(dim);
  for (int position = first; position <= last; ++position) {
    const Entry v(args, info.slot, position, kv_head, Entry::kValue);
    const double weight = std::exp(scores[position] - best);
    total += weight;
    for (int i = 0; i < dim; ++i) o[i] += weight * v[i];
  }
  for (int i = 0; i < dim; ++i) o[i] *= (args.shape.gated ? sigmoid(input[dim + i]) : 1) / total;
  return o;
}

}  // namespace

void attention_for_rows(const AttentionArgs& args, std::span<const int> rows) {
  const int heads = args.shape.heads;
  const int dim = args.shape.head_dim;
  for_each_index(args.batch->shape.rows, [&](int row) { store(args, row); });
  if (args.q.empty()) return;
  for_each_index(static_cast<int>(rows.size()) * heads, [&](int index) {
    const int row = rows[index / heads];
    const int head = index % heads;
    write_row(args.out.col_range(head * dim, dim), row, attend(args, row, head));
  });
}

void attention(const AttentionArgs& args) {
  std::vector<int> rows(args.batch->shape.rows);
  std::iota(rows.begin(), rows.end(), 0);
  attention_for_rows(args, rows);
}

}  // namespace plait::reference
