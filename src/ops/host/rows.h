// Rows as FP32 vectors, for the ops of this folder.
#pragma once

#include <cmath>
#include <span>

#include "base/thread_pool.h"
#include "ops/records.h"
#include "ops/scratch.h"

namespace plait::host {

using Floats = std::span<float>;

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// The tensor is BF16 or F32. Each returns, or leaves in `values`, what the tensor then holds.
Floats read_row(const Tensor& tensor, int row, float* values);
void write_row(const Tensor& tensor, int row, Floats values, Rounding rounding = Rounding::kNone);
void round_to(DType dtype, Floats values);

// Counts are multiples of 16.
float dot(const float* a, const float* b, int count);
void add_scaled(float* y, const float* x, float factor, int count);
float inverse_rms(Floats x, float epsilon);
// Nothing, if the norm has no weights.
void normalize(Floats x, const Norm& norm);
// Each head of x.
void turn(Floats x, int head_width, const float* frequencies, int position);

constexpr Rounding f8_if(bool rounds) { return rounds ? Rounding::kF8 : Rounding::kNone; }

// Calls work(index, memory) for each index below `count`, where memory is `floats` floats of the
// thread's own. A dry run only takes those.
template <typename Work>
void for_each(ThreadPool& pool, Scratch& scratch, int count, size_t floats, const Work& work) {
  auto scope = scratch.scope();
  const size_t stride = round_up(floats, 16);
  auto* memory = scope.take_array<float>(stride * pool.threads());
  if (scratch.measuring()) return;
  pool.run(count, [&](int index, int thread) { work(index, memory + stride * thread); });
}

}  // namespace plait::host
