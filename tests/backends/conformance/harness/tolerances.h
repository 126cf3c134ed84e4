// The error that each op's contract allows, from the arithmetic that it names. BF16 values are at
// most 2⁻⁷ of themselves apart, E4M3 values 2⁻³, and FP32 values 2⁻²³.
#pragma once

#include <cmath>

#include "backends/conformance/harness/compare.h"
#include "ops/weights.h"

namespace plait::conformance {

// A few dozen FP32 operations, or a sum of like-signed terms in a tree, with exp and rsqrt good to
// a few units in the last place.
inline constexpr Tolerance kScalarMath{.mean = 0x1p-18, .peak = 0x1p-16};

// A product with exact inputs. Each of K additions may lose a unit in the last place, since tensor
// cores truncate. Hopper's FP8 ones keep only 13 fraction bits within a group of 128 terms, whose
// errors have random signs: √128 · 2⁻¹³ ≈ 2⁻⁹·⁵. A sum of integers loses nothing, so only its
// scaling counts. A kInt4 weight may be rounded to BF16 twice, each time by up to 2⁻⁸ and by a
// third of that on average. The scale's error may be common to a whole sum; the weights' have
// random signs.
inline Tolerance product_tolerance(const MatrixShape& shape, bool short_fp8_sums) {
  const bool integers = shape.format == WeightFormat::kInt8Row && shape.quantizes_input();
  const double sum = ((integers ? 0 : shape.cols) + 64) * 0x1p-23;
  Tolerance result{.mean = sum / 8, .peak = sum};
  if (shape.quantizes_input() && !integers && short_fp8_sums) {
    result = result + Tolerance{.mean = 0x1p-9, .peak = 0x1p-6};
  }
  if (shape.format == WeightFormat::kInt4) {
    result = result + Tolerance{.mean = 0x1p-8, .peak = 0x1p-6};
  }
  // A gate multiplies two such sums, and its results are smaller than either.
  return shape.gated ? result * 4 + kScalarMath : result;
}

// What a product adds to that when its inputs have an error δ before they are rounded for it. With
// values a step s apart, one input in s / δ lands on the wrong neighbour, so the error becomes
// √(δ·s). One large input among few can move an output by a multiple of s, however small δ is.
// INT8's step is 1/127 of the largest input, which after a gate is up to 16 times their size. So it
// counts as E4M3's.
inline Tolerance carried_into(const MatrixShape& shape, const Tolerance& inputs) {
  const bool bytes = shape.quantizes_input();
  const double mean = inputs.mean + std::sqrt(inputs.mean * (bytes ? 0x1p-3 : 0x1p-7));
  return {.mean = shape.gated ? 2 * mean : mean, .peak = bytes ? 0x1p-2 : 0x1p-5};
}

// The same rule for the ops of DeepSeek's family, which name their roundings. E2M1 values are up to
// half of themselves apart.
inline Tolerance carried_through(Rounding rounding, const Tolerance& inputs) {
  const double step = rounding == Rounding::kNone ? 0x1p-7
                      : rounding == Rounding::kF8 ? 0x1p-3
                                                  : 0x1p-1;
  return {.mean = inputs.mean + std::sqrt(inputs.mean * step),
          .peak = (rounding == Rounding::kNone ? 4 : 2) * step,
          .across_rows = inputs.across_rows};
}

// Probabilities are each off by up to half a BF16 step. An element of q or k that rounds the other
// way moves a score by up to about 2⁻⁵.
inline constexpr Tolerance kAttention{.mean = 0x1p-8, .peak = 0x1p-5};

// With an FP8 cache, one in 16 of those elements of k lands on the wrong E4M3 value, 16 times as
// far away. The mean error stays as it was. This is not for keys that are exact until they are
// stored.
inline constexpr Tolerance kFp8Attention{.mean = kAttention.mean, .peak = 16 * kAttention.peak};

// The chunked form rounds about eight operands to BF16 in a row, each by 2⁻⁹ on average. A head's
// output can nearly cancel before it is normalised, so the size is taken across rows.
inline constexpr Tolerance kChunkedDelta{.mean = 0x1p-7, .peak = 0x1p-3, .across_rows = true};

// The recurrence is FP32 but for the convolution's output: √(2⁻¹⁸ · 2⁻⁷) by the rule above.
inline constexpr Tolerance kRecurrentDelta{.mean = 0x1p-12, .peak = 0x1p-5, .across_rows = true};

// What a 16-bit state adds. A rounding moves an element by a quarter of a step on average, and by
// half a step at most. Their signs are random, and back ends need not round after the same rows.
// One output sums many elements, so it is within eight times the mean.
inline Tolerance state_rounding(DType dtype, int roundings) {
  if (dtype == DType::kF32) return {};
  const double mean = (dtype == DType::kF16 ? 0x1p-10 : 0x1p-7) / 4 * std::sqrt(roundings);
  return {.mean = mean, .peak = 8 * mean, .across_rows = true};
}

}  // namespace plait::conformance
