// The window holds position p's raw qkv in entry p % kConvTaps. A matrix is stored transposed.
// It is rounded to its type after each generated row, and at the end of a page or a prompt.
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
  const Tensor window = Tensor::dense(args.batch->slots.unit(args.conv_window, info.slot, 0),
                                      DType::kBF16, kConvTaps, channels);
  write_row(window, info.position % kConvTaps, read_row(args.qkv, row));
  Vector y(channels);
  for (int tap = 0; tap < kConvTaps; ++tap) {
    const int position = info.position - (kConvTaps - 1) + tap;
    if (position < 0) continue;
    const Vector x = read_row(window, position % kConvTaps);
    for (int c = 0; c < channels; ++c) y[c] += args.conv_weight[c * kConvTaps + tap] * x[c];
  }
  for (double& value : y) value = bf16(silu(value));
  return y;
}

// Steps 2 to 5, for one value head. `matrix` carries S from the row before if that did not store
// it, and is otherwise empty.
Vector advance(const GatedDeltaArgs& args, int row, int head, const Vector& y, Vector& matrix) {
  const RowInfo& info = args.batch->rows[row];
  const auto [key_heads, value_heads, key_dim, value_dim, state_dtype] = args.shape;
  if (info.slot == kPaddingSlot) return Vector(value_dim);
  const int key_head = head / (value_heads / key_heads);
  const Vector q = unit_length(slice(y, key_head * key_dim, key_dim));
  const Vector k = unit_length(slice(y, (key_heads + key_head) * key_dim, key_dim));
  const Vector v = slice(y, 2 * key_heads * key_dim + head * value_dim, value_dim);
  const double beta = sigmoid(read_row(args.b, row).at(head));
  const double g = -std::exp(double{args.a_log[head]}) *
                   softplus(read_row(args.a, row).at(head) + args.dt_bias[head]);
  const double decay = std::exp(g);

  std::byte* unit = args.batch->slots.unit(args.matrices, info.slot, head);
  if (matrix.empty()) {
    matrix.resize(size_t{1} * key_dim * value_dim);
    for (size_t i = 0; i < matrix.size() && info.position > 0; ++i) {
      matrix[i] = load_as_float(unit, state_dtype, i);
    }
  }

  // The columns of S do not mix.
  Vector o(value_dim);
  for (int j = 0; j < value_dim; ++j) {
    const std::span<double> column = std::span(matrix).subspan(size_t{1} * j * key_dim, key_dim);
    for (double& value : column) value *= decay;
    const double u = beta * (v[j] - dot(column, k));
    for (int i = 0; i < key_dim; ++i) column[i] += k[i] * u;
    o[j] = dot(column, q) / std::sqrt(key_dim);
  }

  const SeqInfo& seq = args.batch->seqs[info.seq];
  if (row < args.batch->shape.generating_rows || row + 1 == seq.first_row + seq.rows ||
      (info.position + 1) % kPageTokens == 0) {
    store_matrix(matrix, state_dtype, unit);
    matrix.clear();
  }

  const Vector z = read_row(args.z.col_range(head * value_dim, value_dim), row);
  o = normalized(std::move(o), args.norm);
  for (int j = 0; j < value_dim; ++j) o[j] *= silu(z[j]);
  return o;
}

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
    Vector matrix;
    for (int row = 0; row < rows; ++row) {
      write_row(args.out.col_range(head * dim, dim), row, advance(args, row, head, y[row], matrix));
      take_snapshot(*args.batch, row, args.matrices, head);
    }
  });
}

}  // namespace plait::reference
