// The FP64 vectors that the reference computes with.
#pragma once

#include <cmath>
#include <functional>
#include <span>
#include <vector>

#include "base/tensor.h"
#include "ops/norm.h"

namespace plait::reference {

using Vector = std::vector<double>;

inline double bf16(double x) { return round_to_bf16(static_cast<float>(x)); }
inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
inline double silu(double x) { return x * sigmoid(x); }

double dot(std::span<const double> a, std::span<const double> b);
Vector slice(const Vector& x, int first, int count);
Vector rounded_to_bf16(Vector x);
// x / sqrt(mean(x²) + epsilon) ⊙ weight
Vector normalized(Vector x, const Norm& norm);

// For BF16 and F32 tensors. Writing rounds to the tensor's type.
Vector read_row(const Tensor& tensor, int row);
void write_row(const Tensor& tensor, int row, const Vector& values);

// Calls work(0) to work(count - 1), on all cores, so that real widths can be judged in seconds.
void for_each_index(int count, const std::function<void(int)>& work);

}  // namespace plait::reference
