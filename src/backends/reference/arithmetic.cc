#include "backends/reference/arithmetic.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <thread>

namespace plait::reference {

double dot(std::span<const double> a, std::span<const double> b) {
  PLAIT_CHECK(a.size() == b.size());
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0);
}

Vector slice(const Vector& x, int first, int count) {
  PLAIT_CHECK(first + count <= std::ssize(x));
  return {x.begin() + first, x.begin() + first + count};
}

Vector rounded_to_bf16(Vector x) {
  for (double& value : x) value = bf16(value);
  return x;
}

Vector normalized(Vector x, const Norm& norm) {
  const double rms = std::sqrt(dot(x, x) / static_cast<double>(x.size()) + norm.epsilon);
  for (size_t i = 0; i < x.size(); ++i) x[i] = x[i] / rms * norm.weight[i];
  return x;
}

Vector read_row(const Tensor& tensor, int row) {
  PLAIT_CHECK(row < tensor.rows);
  Vector values(tensor.cols);
  for (int i = 0; i < tensor.cols; ++i) {
    values[i] = load_as_float(tensor.row<void>(row), tensor.dtype, i);
  }
  return values;
}

void write_row(const Tensor& tensor, int row, const Vector& values) {
  PLAIT_CHECK(row < tensor.rows && tensor.cols == std::ssize(values));
  PLAIT_CHECK(tensor.dtype == DType::kBF16 || tensor.dtype == DType::kF32);
  for (int i = 0; i < tensor.cols; ++i) {
    const auto value = static_cast<float>(values[i]);
    if (tensor.dtype == DType::kF32) {
      tensor.row<float>(row)[i] = value;
    } else {
      tensor.row<uint16_t>(row)[i] = float_to_bf16(value);
    }
  }
}

void for_each_index(int count, const std::function<void(int)>& work) {
  static const int kCores = std::min(static_cast<int>(std::thread::hardware_concurrency()), 16);
  thread_local bool nested = false;
  std::atomic<int> next = 0;
  const auto drain = [&] {
    const bool was_nested = nested;
    nested = true;
    for (int index = next++; index < count; index = next++) work(index);
    nested = was_nested;
  };
  std::vector<std::jthread> threads;
  for (int i = 1; !nested && i < std::min(count, kCores); ++i) threads.emplace_back(drain);
  drain();
}

}  // namespace plait::reference
