// The window holds position p's raw qkv in entry p % window_entries(). A matrix is stored
// transposed. It is rounded to its type after each generated row, and at the end of a page or a
// prompt. The log after it holds the raw inputs of drafts, which go on in a copy.
#include <algorithm>

#include "backends/reference/arithmetic.h"
#include "backends/reference/ops.h"

namespace plait::reference {
namespace {

double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::fabs(x))); }

Vector unit_length(Vector x) {
  const double length = std::sqrt(dot(x, x) + 1e-6);
  for (double& value : x) value /= length;
  return x;
}

// Rounds to nearest, ties to even, and saturates.
uint16_t to_f16(double value) {
  if (std::isnan(value)) return 0x7e00;
  const double magnitude = std::min(std::fabs(value), 65504.0);
  const int exponent = std::ilogb(std::max(magnitude, 0x1p-14));
  const auto steps = static_cast<int>(std::nearbyint(std::ldexp(magnitude, 10 - exponent)));
  return static_cast<uint16_t>((std::signbit(value) ? 0x8000 : 0) + ((exponent + 14) << 10) +
                               steps);
}

void store_matrix(const Vector& matrix, DType dtype, std::byte* unit) {
  for (size_t i = 0; i < matrix.size(); ++i) {
    const auto value = static_cast<float>(matrix[i]);
    if (dtype == DType::kF32) {
      reinterpret_cast<float*>(unit)[i] = value;
    } else {
      reinterpret_cast<uint16_t*>(unit)[i] =
          dtype == DType::kF16 ? to_f16(value) : float_to_bf16(value);
    }
  }
}

// Step 1. Rows of a sequence must come in order.
Vector convolve(const GatedDeltaArgs& args, int row) {
  const RowInfo& info = args.batch->rows[row];
  const int channels = args.shape.channels();
  if (info.slot == kPaddingSlot) return {};
  const int entries = args.shape.window_entries();
  const Tensor window = Tensor::dense(args.batch->slots.unit(args.conv_window, info.slot, 0),
                                      DType::kBF16, entries, channels);
  write_row(window, info.position % entries, read_row(args.qkv, row));
  Vector y(channels);
  for (int tap = 0; tap < kConvTaps; ++tap) {
    const int position = info.position - (kConvTaps - 1) + tap;
    if (position < 0) continue;
    const Vector x = read_row(window, position % entries);
    for (int c = 0; c < channels; ++c) y[c] += args.conv_weight[c * kConvTaps + tap] * x[c];
  }
  for (double& value : y) value = bf16(silu(value));
  return y;
}

// Steps 2 to 5, for one value head of one sequence.
class Head {
 public:
  Head(const GatedDeltaArgs& args, const SeqInfo& seq, int head)
      : args_(args),
        shape_(args.shape),
        head_(head),
        settled_(seq.start + seq.rows - seq.drafts),
        stored_(args.batch->slots.unit(args.matrices, seq.slot, head)),
        matrix_(size_t{1} * shape_.key_dim * shape_.value_dim),
        log_(reinterpret_cast<float*>(stored_ + size_of(shape_.state_dtype) * matrix_.size())) {
    if (seq.start > 0) load();
    for (int i = 0; i < seq.recalled; ++i) {
      update(Vector(entry(i), entry(i + 1)), seq.start - seq.recalled + i);
      store();
    }
  }

  Vector advance(int row, const Vector& y, bool stores) {
    const int key_dim = shape_.key_dim;
    const int value_dim = shape_.value_dim;
    const int key_head = head_ / (shape_.value_heads / shape_.key_heads);
    Vector inputs = slice(y, (shape_.key_heads + key_head) * key_dim, key_dim);
    const Vector v = slice(y, 2 * shape_.key_heads * key_dim + head_ * value_dim, value_dim);
    inputs.insert(inputs.end(), v.begin(), v.end());
    inputs.push_back(read_row(args_.a, row).at(head_));
    inputs.push_back(read_row(args_.b, row).at(head_));
    update(inputs, args_.batch->rows[row].position);

    const Vector q = unit_length(slice(y, key_head * key_dim, key_dim));
    Vector o(value_dim);
    for (int j = 0; j < value_dim; ++j) o[j] = dot(column(j), q) / std::sqrt(key_dim);
    if (stores) store();
    const Vector z = read_row(args_.z.col_range(head_ * value_dim, value_dim), row);
    o = normalized(std::move(o), args_.norm);
    for (int j = 0; j < value_dim; ++j) o[j] *= silu(z[j]);
    return o;
  }

 private:
  float* entry(int index) const { return log_ + index * (shape_.key_dim + shape_.value_dim + 2); }
  // The columns of S do not mix.
  std::span<double> column(int j) {
    return std::span(matrix_).subspan(size_t{1} * j * shape_.key_dim, shape_.key_dim);
  }

  // `inputs` are k, v, a and b, which are all BF16.
  void update(const Vector& inputs, int position) {
    if (position == settled_) {
      copy_.resize(size_of(shape_.state_dtype) * matrix_.size());
      stored_ = copy_.data();
    }
    if (position >= settled_) std::ranges::copy(inputs, entry(position - settled_));
    const int key_dim = shape_.key_dim;
    const Vector k = unit_length(slice(inputs, 0, key_dim));
    const double a = inputs[key_dim + shape_.value_dim];
    const double decay =
        std::exp(-std::exp(double{args_.a_log[head_]}) * softplus(a + args_.dt_bias[head_]));
    for (int j = 0; j < shape_.value_dim; ++j) {
      for (double& value : column(j)) value *= decay;
      const double u = sigmoid(inputs.back()) * (inputs[key_dim + j] - dot(column(j), k));
      for (int i = 0; i < key_dim; ++i) column(j)[i] += k[i] * u;
    }
  }

  void load() {
    for (size_t i = 0; i < matrix_.size(); ++i) {
      matrix_[i] = load_as_float(stored_, shape_.state_dtype, i);
    }
  }

  void store() {
    store_matrix(matrix_, shape_.state_dtype, stored_);
    load();
  }

  const GatedDeltaArgs& args_;
  const GatedDeltaShape& shape_;
  int head_;
  int settled_;
  std::byte* stored_;
  Vector matrix_;
  float* log_;
  std::vector<std::byte> copy_;
};

void take_snapshot(const Batch& batch, int row, FixedState state, int unit) {
  const int32_t slot = batch.snapshot_after(row);
  if (slot == kNoSnapshot) return;
  std::copy_n(batch.slots.unit(state, batch.rows[row].slot, unit), state.unit_bytes,
              batch.slots.unit(state, slot, unit));
}

}  // namespace

void gated_delta(const GatedDeltaArgs& args) {
  const int rows = args.batch->shape.rows;
  const int dim = args.shape.value_dim;
  std::vector<Vector> y(rows);
  for (int row = 0; row < rows; ++row) {
    y[row] = convolve(args, row);
    take_snapshot(*args.batch, row, args.conv_window, 0);
  }
  for_each_index(args.shape.value_heads, [&](int head) {
    const Batch& batch = *args.batch;
    const Tensor out = args.out.col_range(head * dim, dim);
    for (const SeqInfo& seq : std::span(batch.seqs, batch.shape.seqs)) {
      if (seq.slot == kPaddingSlot) {
        write_row(out, seq.first_row, Vector(dim));
        continue;
      }
      Head state(args, seq, head);
      for (int row = seq.first_row, end = row + seq.rows; row < end; ++row) {
        const bool stores = row < batch.shape.generating_rows || row + 1 == end ||
                            (batch.rows[row].position + 1) % kPageTokens == 0;
        write_row(out, row, state.advance(row, y[row], stores));
        take_snapshot(batch, row, args.matrices, head);
      }
    }
  });
}

}  // namespace plait::reference
