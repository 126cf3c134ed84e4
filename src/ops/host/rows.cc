#include "ops/host/rows.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace plait::host {
namespace {

// Loops of this length become vector instructions.
constexpr int kLanes = 16;

EntryFormat format_of(const Tensor& tensor) {
  return {.width = tensor.cols, .dtype = tensor.dtype};
}

}  // namespace

Floats read_row(const Tensor& tensor, int row, float* values) {
  format_of(tensor).decode(tensor.row<std::byte>(row), values);
  return {values, static_cast<size_t>(tensor.cols)};
}

void round_to(DType dtype, Floats values) {
  if (dtype == DType::kBF16) std::ranges::transform(values, values.begin(), round_to_bf16);
}

void write_row(const Tensor& tensor, int row, Floats values, Rounding rounding) {
  round_to(tensor.dtype, values);
  round_groups(rounding, values);
  format_of(tensor).encode(values.data(), tensor.row<std::byte>(row));
}

float dot(const float* a, const float* b, int count) {
  std::array<float, kLanes> sums{};
  for (int i = 0; i < count; i += kLanes) {
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  return std::accumulate(sums.begin(), sums.end(), 0.0F);
}

void add_scaled(float* __restrict y, const float* __restrict x, float factor, int count) {
  for (int i = 0; i < count; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) y[i + lane] += factor * x[i + lane];
  }
}

float inverse_rms(Floats x, float epsilon) {
  const auto count = static_cast<int>(x.size());
  return 1 / std::sqrt(dot(x.data(), x.data(), count) / count + epsilon);
}

void normalize(Floats x, const Norm& norm) {
  if (norm.weight == nullptr) return;
  const float factor = inverse_rms(x, norm.epsilon);
  for (size_t i = 0; i < x.size(); ++i) x[i] = x[i] * factor * norm.weight[i];
}

void turn(Floats x, int head_width, const float* frequencies, int position) {
  for (int pair = 0; pair < kTurnedPairs; ++pair) {
    const float angle = static_cast<float>(position) * frequencies[pair];
    const float cos = std::cos(angle);
    const float sin = std::sin(angle);
    for (size_t i = head_width - 2 * (kTurnedPairs - pair); i < x.size(); i += head_width) {
      const float u = x[i];
      x[i] = u * cos - x[i + 1] * sin;
      x[i + 1] = u * sin + x[i + 1] * cos;
    }
  }
}

}  // namespace plait::host
