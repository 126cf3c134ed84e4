// The inner loops of attention and Gated DeltaNet. Contracts: kernels.h.
#if defined(PLAIT_CPU_MIXERS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef PLAIT_CPU_MIXERS_INL
#undef PLAIT_CPU_MIXERS_INL
#else
#define PLAIT_CPU_MIXERS_INL
#endif

#include "backends/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::cpu::HWY_NAMESPACE {

inline void norm_rope(float* x, int count, Norm norm, const float* cos, const float* sin,
                      int pairs) {
  if (norm.weight != nullptr) {
    const Vector scale = inverse_rms(x, count, norm.epsilon);
    for (int i = 0; i < count; i += kLanes) {
      store(hn::Mul(hn::Mul(load(x, i, count), scale), load(norm.weight, i, count)), x, i, count);
    }
  }
  for (int i = 0; i < pairs; i += kLanes) {
    const Vector real = load(x, i, pairs);
    const Vector imaginary = load(x + pairs, i, pairs);
    const Vector c = load(cos, i, pairs);
    const Vector s = load(sin, i, pairs);
    store(hn::NegMulAdd(imaginary, s, hn::Mul(real, c)), x, i, pairs);
    store(hn::MulAdd(real, s, hn::Mul(imaginary, c)), x + pairs, i, pairs);
  }
}

inline void widen_page(const uint8_t* page, int count, uint16_t* out) {
  const hn::Repartition<int16_t, Floats> words;
  const hn::Repartition<uint8_t, Floats> bytes;
  const hn::Rebind<int8_t, decltype(words)> codes;
  // Entry min(code, 8) normalises a subnormal. With kRebias it moves the exponent's bias to BF16's.
  constexpr int16_t kRebias = (120 << 3) - 64;
  const auto offsets =
      hn::Dup128VecFromValues(bytes, 0, 47, 54, 57, 60, 61, 62, 63, 64, 0, 0, 0, 0, 0, 0, 0);
  for (int i = 0; i < count; i += 2 * kLanes) {
    prefetch_l2(page + i, kStreamAheadBytes);
    const auto code =
        hn::PromoteTo(words, hn::LoadU(codes, reinterpret_cast<const int8_t*>(page + i)));
    const auto magnitude = hn::And(code, hn::Set(words, 0x7f));
    const auto offset = hn::TableLookupBytes(offsets, hn::Min(magnitude, hn::Set(words, 8)));
    const auto bits =
        hn::IfThenZeroElse(hn::Eq(magnitude, hn::Zero(words)),
                           hn::Add(hn::Add(magnitude, offset), hn::Set(words, kRebias)));
    hn::StoreU(hn::OrAnd(hn::ShiftLeft<4>(bits), code, hn::SignBit(words)), words,
               reinterpret_cast<int16_t*>(out + i));
  }
}

HWY_INLINE Vector load_scores(const float* scores, int i, int visible, float scale) {
  return hn::IfThenElse(hn::FirstN(kF32, std::max(visible - i, 0)),
                        hn::Mul(load(scores + i), splat(scale)), splat(-kInfinity));
}

inline float softmax_page(const float* scores, int visible, float scale, RunningSoftmax& softmax,
                          uint16_t* probabilities) {
  Vector peaks = splat(softmax.peak);
  for (int i = 0; i < kPageTokens; i += kLanes) {
    peaks = hn::Max(peaks, load_scores(scores, i, visible, scale));
  }
  const float peak = hn::ReduceMax(kF32, peaks);
  Vector total = splat(0);
  for (int i = 0; i < kPageTokens; i += kLanes) {
    const Vector probability = rounded_to_bf16(
        hn::Exp(kF32, hn::Sub(load_scores(scores, i, visible, scale), splat(peak))));
    store(probability, probabilities + i);
    total = hn::Add(total, probability);
  }
  const float keep = peak == softmax.peak ? 1 : std::exp(softmax.peak - peak);
  softmax = {peak, softmax.total * keep + hn::ReduceSum(kF32, total)};
  return keep;
}

inline void ragged_product(const uint16_t* x, const uint16_t* panel, int width, int depth,
                           float* sums) {
  for (int n = 0; n < width; n += kLanes) {
    Vector even_sum = splat(0);
    Vector odd_sum = splat(0);
    for (int k = 0; k < depth; k += 2) {
      const Vector pairs = load_pairs(panel + panel_index(n, k, width));
      even_sum = hn::MulAdd(splat(bf16_to_float(x[k])), evens(pairs), even_sum);
      if (k + 1 < depth) odd_sum = hn::MulAdd(splat(bf16_to_float(x[k + 1])), odds(pairs), odd_sum);
    }
    store(hn::Add(even_sum, odd_sum), sums + n);
  }
}

HWY_INLINE Vector load_or_zero(const uint16_t* row, int i, int count) {
  return row == nullptr ? splat(0) : load(row, i, count);
}

inline void convolve(const uint16_t* const* inputs, int rows, const float* weights, int width,
                     float* out) {
  static_assert(kConvTaps == 4);
  for (int i = 0; i < width; i += kLanes) {
    std::array<float, kConvTaps * kLanes> padded;
    const float* taps = weights + i * kConvTaps;
    if (width - i < kLanes) {
      padded.fill(0);
      std::copy_n(taps, (width - i) * kConvTaps, padded.data());
      taps = padded.data();
    }
    Vector w0, w1, w2, w3;
    hn::LoadInterleaved4(kF32, taps, w0, w1, w2, w3);
    Vector x0 = load_or_zero(inputs[0], i, width);
    Vector x1 = load_or_zero(inputs[1], i, width);
    Vector x2 = load_or_zero(inputs[2], i, width);
    for (int r = 0; r < rows; ++r) {
      const Vector x3 = load(inputs[r + 3], i, width);
      const Vector y = hn::MulAdd(w3, x3, hn::MulAdd(w2, x2, hn::MulAdd(w1, x1, hn::Mul(w0, x0))));
      store(rounded_to_bf16(silu(y)), out + r * width, i, width);
      x0 = std::exchange(x1, std::exchange(x2, x3));
    }
  }
}

inline void unit_norm(float* x, int count, float scale) {
  const Vector factor = splat(scale / std::sqrt(sum_squares(x, count) + 1e-6F));
  for (int i = 0; i < count; i += kLanes) store(hn::Mul(load(x, i, count), factor), x, i, count);
}

// Columns of the state do not mix, so a strip of them takes all the rows while it is in the L1
// cache. Each strip is stored whole: [key_dim][kVectors vectors].
template <int kVectors, typename Tag>
HWY_INLINE void delta_strip(Tag d, const DeltaRows& args, int first) {
  constexpr int kStep = hn::MaxLanes(Tag());
  const int key_dim = args.key_dim;
  float* const strip = args.state + first * key_dim;
  for (int r = 0; r < args.rows; ++r) {
    const float* q = args.q + r * key_dim;
    const float* k = args.k + r * key_dim;
    float* values = args.v + r * args.value_dim + first;
    const auto decay = hn::Set(d, args.decay[r]);
    hn::Vec<Tag> update[kVectors];
    hn::Vec<Tag> out[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) update[v] = out[v] = hn::Zero(d);
    for (int i = 0; i < key_dim; ++i) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const float* state = strip + (i * kVectors + v) * kStep;
        update[v] = hn::MulAdd(hn::LoadU(d, state), hn::Set(d, k[i]), update[v]);
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      const auto error = hn::NegMulAdd(decay, update[v], hn::LoadU(d, values + v * kStep));
      update[v] = hn::Mul(hn::Set(d, args.beta[r]), error);
    }
    for (int i = 0; i < key_dim; ++i) {
      const auto key = hn::Set(d, k[i]);
      const auto query = hn::Set(d, q[i]);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        float* state = strip + (i * kVectors + v) * kStep;
        const auto next = hn::MulAdd(key, update[v], hn::Mul(decay, hn::LoadU(d, state)));
        hn::StoreU(next, d, state);
        out[v] = hn::MulAdd(next, query, out[v]);
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) hn::StoreU(out[v], d, values + v * kStep);
  }
}

inline void delta_rule(const DeltaRows& args) {
  int first = 0;
  for (; first + 4 * kLanes <= args.value_dim; first += 4 * kLanes) {
    delta_strip<4>(kF32, args, first);
  }
  for (; first < args.value_dim; first += 8) delta_strip<2>(hn::FixedTag<float, 4>(), args, first);
}

using StateFloats = hn::CappedTag<float, 8>;

template <typename Half>
HWY_INLINE void widen_state_from(const uint16_t* state, int count, float* out) {
  const StateFloats d;
  const hn::Rebind<Half, StateFloats> halves;
  for (int i = 0; i < count; i += hn::MaxLanes(d)) {
    hn::StoreU(hn::PromoteTo(d, hn::LoadU(halves, reinterpret_cast<const Half*>(state + i))), d,
               out + i);
  }
}

inline void widen_state(const uint16_t* state, DType dtype, int count, float* out) {
  if (dtype == DType::kF16) return widen_state_from<hwy::float16_t>(state, count, out);
  widen_state_from<hwy::bfloat16_t>(state, count, out);
}

template <typename Half>
HWY_INLINE void narrow_state_to(const float* state, int count, uint16_t* out) {
  const StateFloats d;
  const hn::Rebind<Half, StateFloats> halves;
  for (int i = 0; i < count; i += hn::MaxLanes(d)) {
    auto value = hn::LoadU(d, state + i);
    if constexpr (std::is_same_v<Half, hwy::float16_t>) {
      value = hn::Clamp(value, hn::Set(d, -65504.0F), hn::Set(d, 65504.0F));
    }
    hn::StoreU(hn::DemoteTo(halves, value), halves, reinterpret_cast<Half*>(out + i));
  }
}

inline void narrow_state(const float* state, DType dtype, int count, uint16_t* out) {
  if (dtype == DType::kF16) return narrow_state_to<hwy::float16_t>(state, count, out);
  narrow_state_to<hwy::bfloat16_t>(state, count, out);
}

inline void gated_norm(const float* x, const uint16_t* z, int count, Norm norm, uint16_t* out) {
  const Vector scale = inverse_rms(x, count, norm.epsilon);
  for (int i = 0; i < count; i += kLanes) {
    const Vector normed = hn::Mul(hn::Mul(load(x, i, count), scale), load(norm.weight, i, count));
    store(hn::Mul(normed, silu(load(z, i, count))), out, i, count);
  }
}

}  // namespace plait::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
