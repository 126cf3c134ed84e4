// Passes over one row. Contracts: kernels.h.
#if defined(PLAIT_CPU_ROWS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef PLAIT_CPU_ROWS_INL
#undef PLAIT_CPU_ROWS_INL
#else
#define PLAIT_CPU_ROWS_INL
#endif

#include "backends/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::cpu::HWY_NAMESPACE {

inline void widen(const uint16_t* x, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) store(load(x, i, count), out, i, count);
}

inline void narrow(const float* x, int count, float scale, const uint16_t* gate, uint16_t* out) {
  for (int i = 0; i < count; i += kLanes) {
    Vector value = hn::Mul(load(x, i, count), splat(scale));
    if (gate != nullptr) value = hn::Mul(value, sigmoid(load(gate, i, count)));
    store(value, out, i, count);
  }
}

inline void blend(float* y, float keep, const float* x, float scale, int count) {
  for (int i = 0; i < count; i += kLanes) {
    const Vector added = hn::Mul(load(x, i, count), splat(scale));
    store(hn::MulAdd(load(y, i, count), splat(keep), added), y, i, count);
  }
}

inline void add_bf16(float* y, const uint16_t* x, float scale, int count) {
  for (int i = 0; i < count; i += kLanes) {
    store(hn::MulAdd(load(x, i, count), splat(scale), load(y, i, count)), y, i, count);
  }
}

inline void rms_norm(const uint16_t* x, int count, Norm norm, uint16_t* out) {
  const Vector scale = inverse_rms(x, count, norm.epsilon);
  for (int i = 0; i < count; i += kLanes) {
    store(hn::Mul(hn::Mul(load(x, i, count), scale), load(norm.weight, i, count)), out, i, count);
  }
}

// With −∞ for NaN, and past the row's end.
HWY_INLINE Vector load_logits(const float* x, int i, int count) {
  const Vector value = load(x, i, count);
  const auto real = hn::AndNot(hn::IsNaN(value), hn::FirstN(kF32, std::min(count - i, kLanes)));
  return hn::IfThenElse(real, value, splat(-kInfinity));
}

inline int find_above(const float* x, int first, int count, float bar) {
  int i = first;
  while (i + kLanes <= count && hn::AllFalse(kF32, hn::Gt(load(x + i), splat(bar)))) i += kLanes;
  while (i < count && !(x[i] > bar)) ++i;
  return i;
}

// Among random values the best so far changes rarely, so this is one pass of vectors.
inline int argmax(const float* x, int count) {
  int best = 0;
  for (int i = find_above(x, 0, count, -kInfinity); i < count;
       i = find_above(x, i + 1, count, x[i])) {
    best = i;
  }
  return best;
}

inline double sum_exp(const float* x, int count, float peak) {
  constexpr int kRun = 512;              // Short enough for FP32 to sum it well.
  if (peak == -kInfinity) return count;  // The lanes past the end would count too.
  double total = 0;
  for (int first = 0; first < count; first += kRun) {
    Vector sum = splat(0);
    for (int i = first; i < std::min(first + kRun, count); i += kLanes) {
      const Vector logit = load_logits(x, i, count);
      const Vector gap =
          hn::IfThenZeroElse(hn::Eq(logit, splat(peak)), hn::Sub(logit, splat(peak)));
      sum = hn::Add(sum, hn::Exp(kF32, gap));
    }
    total += hn::ReduceSum(kF32, sum);
  }
  return total;
}

inline uint32_t read_through(const std::byte* data, size_t bytes, bool open_pages) {
  Vector folded = splat(0);
  for (size_t i = 0; i < bytes; i += sizeof(Vector)) {
    if (open_pages) open_page_ahead(data + i, sizeof(Vector));
    prefetch_l2(data + i, kStreamAheadBytes);
    folded = hn::Xor(folded, load(reinterpret_cast<const float*>(data + i)));
  }
  return hn::ReduceSum(kU32, hn::BitCast(kU32, folded));
}

}  // namespace plait::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
