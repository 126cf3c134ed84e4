// What the kernels share: loads and stores that stop at a row's end, and activations.
#if defined(PLAIT_CPU_VECTOR_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef PLAIT_CPU_VECTOR_INL
#undef PLAIT_CPU_VECTOR_INL
#else
#define PLAIT_CPU_VECTOR_INL
#endif

#include <hwy/cache_control.h>
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include "backends/cpu/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace plait::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, kHalfPanel>;
using Vector = hn::Vec<Floats>;
inline constexpr Floats kF32;
inline constexpr hn::RebindToUnsigned<Floats> kU32;
inline constexpr hn::RebindToSigned<Floats> kI32;
inline constexpr hn::Rebind<hwy::bfloat16_t, Floats> kBF16;
inline constexpr int kLanes = hn::MaxLanes(kF32);
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Vector splat(float value) { return hn::Set(kF32, value); }

HWY_INLINE Vector load(const float* from) { return hn::LoadU(kF32, from); }
HWY_INLINE Vector load(const uint16_t* from) {
  return hn::PromoteTo(kF32, hn::LoadU(kBF16, reinterpret_cast<const hwy::bfloat16_t*>(from)));
}

HWY_INLINE void store(Vector value, float* to) { hn::StoreU(value, kF32, to); }
HWY_INLINE void store(Vector value, uint16_t* to) {
  hn::StoreU(hn::DemoteTo(kBF16, value), kBF16, reinterpret_cast<hwy::bfloat16_t*>(to));
}

template <typename T>
HWY_NOINLINE Vector load_tail(const T* from, int count) {
  std::array<T, kLanes> lanes{};
  std::copy_n(from, count, lanes.data());
  return load(lanes.data());
}

template <typename T>
HWY_NOINLINE void store_tail(Vector value, T* to, int count) {
  std::array<T, kLanes> lanes;
  store(value, lanes.data());
  std::copy_n(lanes.data(), count, to);
}

// The vector at `i` of a row of `count`, with zeros past its end.
template <typename T>
HWY_INLINE Vector load(const T* row, int i, int count) {
  return HWY_LIKELY(count - i >= kLanes) ? load(row + i) : load_tail(row + i, count - i);
}

template <typename T>
HWY_INLINE void store(Vector value, T* row, int i, int count) {
  if (HWY_LIKELY(count - i >= kLanes)) {
    store(value, row + i);
  } else {
    store_tail(value, row + i, count - i);
  }
}

HWY_INLINE Vector rounded_to_bf16(Vector x) { return hn::PromoteTo(kF32, hn::DemoteTo(kBF16, x)); }

// The first and the second BF16 of each 32-bit lane.
HWY_INLINE Vector load_pairs(const uint16_t* pairs) {
  return hn::BitCast(kF32, hn::LoadU(hn::Repartition<uint16_t, Floats>(), pairs));
}
HWY_INLINE Vector evens(Vector pairs) {
  return hn::BitCast(kF32, hn::ShiftLeft<16>(hn::BitCast(kU32, pairs)));
}
HWY_INLINE Vector odds(Vector pairs) {
  return hn::And(pairs, hn::BitCast(kF32, hn::Set(kU32, 0xffff0000U)));
}

HWY_INLINE Vector sigmoid(Vector x) {
  const Vector exponent = hn::Min(hn::Neg(x), splat(88));  // Exp does not saturate.
  return hn::Div(splat(1), hn::Add(splat(1), hn::Exp(kF32, exponent)));
}

HWY_INLINE Vector silu(Vector x) { return hn::Mul(x, sigmoid(x)); }

template <typename T>
HWY_INLINE float sum_squares(const T* x, int count) {
  Vector sum = splat(0);
  for (int i = 0; i < count; i += kLanes) {
    const Vector value = load(x, i, count);
    sum = hn::MulAdd(value, value, sum);
  }
  return hn::ReduceSum(kF32, sum);
}

template <typename T>
HWY_INLINE Vector inverse_rms(const T* x, int count, float epsilon) {
  return splat(1 / std::sqrt(sum_squares(x, count) / static_cast<float>(count) + epsilon));
}

// Asks for the line `bytes` past `at`, which need not be mapped.
HWY_INLINE void prefetch_l2(const void* at, int bytes) {
  __builtin_prefetch(static_cast<const char*>(at) + bytes, 0, 2);
}

// For a stream that has reached `at`, and moves on by `step` bytes, which divide a page.
HWY_INLINE void open_page_ahead(const void* at, size_t step) {
  const size_t offset = reinterpret_cast<uintptr_t>(at) % kMemoryPageBytes;
  if (offset >= step) return;
  for (int line = 0; line < kOpeningBytes; line += 64) {
    prefetch_l2(at, kOpenAheadBytes - static_cast<int>(offset) + line);
  }
}

}  // namespace plait::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
