// What comes before and after a product: quantisation, scales, activations. Contracts: kernels.h.
#if defined(PLAIT_CPU_SCALING_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef PLAIT_CPU_SCALING_INL
#undef PLAIT_CPU_SCALING_INL
#else
#define PLAIT_CPU_SCALING_INL
#endif

#include "backends/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::cpu::HWY_NAMESPACE {

// The scale that takes the largest magnitude to `top`, unless the rule gives one. Magnitudes are
// compared as integers, so that a NaN is not lost.
HWY_INLINE float input_scale(const uint16_t* x, int count, const InputRule& rule, float top) {
  if (rule.kind == InputRule::kStatic) return rule.scale;
  auto range = hn::BitCast(kI32, splat(kMinActivationRange));
  for (int i = 0; i < count; i += kLanes) {
    range = hn::Max(range, hn::BitCast(kI32, hn::Abs(load(x, i, count))));
  }
  return std::bit_cast<float>(hn::ReduceMax(kI32, range)) / top;
}

inline float quantize_e4m3(const uint16_t* x, int count, const InputRule& rule, uint16_t* out) {
  const float scale = input_scale(x, count, rule, kE4M3Max);
  const Vector inverse = splat(1 / scale);
  for (int i = 0; i < count; i += kLanes) {
    const Vector scaled = hn::Mul(load(x, i, count), inverse);
    const Vector value = hn::IfThenElse(hn::Gt(hn::Abs(scaled), splat(kE4M3Max)),
                                        hn::CopySignToAbs(splat(kE4M3Max), scaled), scaled);
    // Adding 2²⁰ times its power of two leaves a value three bits of mantissa.
    const Vector power = hn::Max(hn::And(value, splat(kInfinity)), splat(0x1p-6F));
    const Vector large = hn::CopySignToAbs(hn::Mul(power, splat(0x1p20F)), value);
    store(hn::Sub(hn::Add(value, large), large), out + i);
  }
  return scale;
}

inline float quantize_int8(const uint16_t* x, int count, const InputRule& rule, uint16_t* out) {
  const hn::Rebind<uint16_t, Floats> codes;
  const float scale = input_scale(x, count, rule, 127);
  const Vector inverse = splat(1 / scale);
  const Vector low = splat(static_cast<float>(-128 - rule.zero));
  const Vector high = splat(static_cast<float>(127 - rule.zero));
  const auto offset = hn::Set(kI32, rule.zero + kInt8InputOffset);
  for (int i = 0; i < count; i += kLanes) {
    const Vector value = hn::Clamp(hn::Mul(load(x, i, count), inverse), low, high);
    hn::StoreU(hn::DemoteTo(codes, hn::Add(hn::NearestInt(value), offset)), codes, out + i);
  }
  return scale;
}

inline void add_scaled(const float* sums, int rows, const float* row_scales,
                       const float* half_scales, float* totals) {
  for (int r = 0; r < rows; ++r, sums += kPanelWidth, totals += kPanelWidth) {
    const float row_scale = row_scales != nullptr ? row_scales[r] : 1;
#pragma GCC unroll 8
    for (int i = 0; i < kPanelWidth; i += kLanes) {
      const Vector scale = splat(row_scale * half_scales[i / kHalfPanel]);
      store(hn::MulAdd(scale, load(sums + i), load(totals + i)), totals + i);
    }
  }
}

inline void scale_sums(float* sums, int rows, const float* row_scales, const float* scales,
                       const int32_t* excess) {
  for (int r = 0; r < rows; ++r, sums += kPanelWidth) {
    const Vector row_scale = splat(row_scales != nullptr ? row_scales[r] : 1);
#pragma GCC unroll 8
    for (int i = 0; i < kPanelWidth; i += kLanes) {
      Vector sum = load(sums + i);
      if (excess != nullptr) {
        sum = hn::ConvertTo(kF32, hn::Sub(hn::BitCast(kI32, sum), hn::LoadU(kI32, excess + i)));
      }
      store(hn::Mul(hn::Mul(row_scale, load(scales + i)), sum), sums + i);
    }
  }
}

// The normal tail is formula 7.1.26 of Abramowitz and Stegun's handbook, good to 10⁻⁷.
HWY_INLINE Vector gelu(Vector x) {
  const Vector z = hn::Mul(hn::Abs(x), splat(std::numbers::sqrt2_v<float> / 2));
  const Vector t = hn::Div(splat(1), hn::MulAdd(splat(0.3275911F), z, splat(1)));
  Vector series = splat(1.061405429F);
  for (const float term : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F, 0.0F}) {
    series = hn::MulAdd(series, t, splat(term));
  }
  const Vector tail = hn::Mul(hn::Mul(series, splat(0.5F)), hn::Exp(kF32, hn::Neg(hn::Mul(z, z))));
  return hn::Mul(x, hn::IfNegativeThenElse(x, tail, hn::Sub(splat(1), tail)));
}

template <Finish kFinish, typename Out>
void finish_as(const float* sums, const float* bias, const Tensor& out, int first, int count) {
  const int rows = out.rows;
  const int64_t stride = out.stride;
  for (int i = 0; i < count; i += kLanes) {
    const Vector first_bias = bias != nullptr ? load(bias + first, i, count) : splat(0);
    Vector second_bias = splat(0);
    if (kFinish >= Finish::kSiLU && bias != nullptr) {
      second_bias = load(bias + out.cols + first, i, count);
    }
    Out* row = out.row<Out>(0) + first;
    for (int r = 0; r < rows; ++r, row += stride) {
      const float* from = sums + r * kPanelWidth + i;
      Vector value = hn::Add(load(from), first_bias);
      if constexpr (kFinish == Finish::kAccumulate) {
        value = hn::Add(load(row, i, count), value);
      } else if constexpr (kFinish == Finish::kSquaredReLU) {
        value = hn::IfThenZeroElse(hn::Lt(value, splat(0)), hn::Mul(value, value));
      } else if constexpr (kFinish >= Finish::kSiLU) {
        value = hn::Mul(kFinish == Finish::kSiLU ? silu(value) : gelu(value),
                        hn::Add(load(from + kHalfPanel), second_bias));
      }
      store(value, row, i, count);
    }
  }
}

inline void finish(const float* sums, const float* bias, Finish kind, const Tensor& out, int first,
                   int count) {
  static constexpr std::array kToBF16{
      finish_as<Finish::kStore, uint16_t>, finish_as<Finish::kAccumulate, uint16_t>,
      finish_as<Finish::kSquaredReLU, uint16_t>, finish_as<Finish::kSiLU, uint16_t>,
      finish_as<Finish::kGELU, uint16_t>};
  const auto chosen = out.dtype == DType::kF32 ? finish_as<Finish::kStore, float>
                                               : kToBF16[static_cast<size_t>(kind)];
  chosen(sums, bias, out, first, count);
}

}  // namespace plait::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
