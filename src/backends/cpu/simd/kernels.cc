#include "backends/cpu/kernels.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>
#include <type_traits>
#include <utility>

#include "backends/cpu/features.h"
#include "ops/gated_delta.h"
#include "ops/linear.h"

// Each target costs a compilation. AVX3_ZEN4 adds BF16 dot products to AVX-512; the last four are
// the baselines, of which a build has one.
#define HWY_DISABLED_TARGETS \
  ~(HWY_AVX3_ZEN4 | HWY_AVX3 | HWY_AVX2 | HWY_SSE2 | HWY_NEON_WITHOUT_AES | HWY_EMU128 | HWY_SCALAR)
#define HWY_TARGET_INCLUDE "backends/cpu/simd/kernels.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include <hwy/highway.h>
#include <hwy/targets.h>

#include "backends/cpu/simd/amx-inl.h"
#include "backends/cpu/simd/expand-inl.h"
#include "backends/cpu/simd/integer-inl.h"
#include "backends/cpu/simd/mixers-inl.h"
#include "backends/cpu/simd/product-inl.h"
#include "backends/cpu/simd/rows-inl.h"
#include "backends/cpu/simd/scaling-inl.h"

namespace plait::cpu::HWY_NAMESPACE {

const Kernels& kernels() {
  static const Kernels kKernels{.name = hwy::TargetName(HWY_TARGET),
                                .tile_rows = kTileRows,
                                .vectors = kVectorKernel,
                                .bf16 = kVectorKernel,
                                .int8 = kIntegerKernel<WideningDot>,
                                .pack_row = kVectorKernel.pack_row,
                                .product = product,
                                .expanded_depth = kExpandedDepth,
                                .expand = expand,
                                .expanded_product = whole_product<TileElement>,
                                .packed_rows = kPackedRows,
                                .packed_product = packed_product,
                                .quantize_e4m3 = quantize_e4m3,
                                .quantize_int8 = quantize_int8,
                                .add_scaled = add_scaled,
                                .scale_sums = scale_sums,
                                .finish = finish,
                                .widen = widen,
                                .narrow = narrow,
                                .blend = blend,
                                .add_bf16 = add_bf16,
                                .rms_norm = rms_norm,
                                .argmax = argmax,
                                .sum_exp = sum_exp,
                                .find_above = find_above,
                                .read_through = read_through,
                                .norm_rope = norm_rope,
                                .widen_page = widen_page,
                                .softmax_page = softmax_page,
                                .ragged_product = ragged_product,
                                .convolve = convolve,
                                .unit_norm = unit_norm,
                                .delta_rule = delta_rule,
                                .widen_state = widen_state,
                                .narrow_state = narrow_state,
                                .gated_norm = gated_norm};
  return kKernels;
}

// This target's sets, fastest first. Some have instructions that Highway does not look for.
void add_runnable(std::vector<Kernels>& sets) {
  Kernels plain = kernels();
#if HWY_TARGET == HWY_AVX3_ZEN4
  plain.name = "AVX3_BF16";
  plain.int8 = kIntegerKernel<VnniDot>;
  if (enable_amx()) {
    Kernels& amx = sets.emplace_back(plain);
    amx.name = "AMX";
    amx.bf16 = kAmxKernel<uint16_t>;
    amx.int8 = kAmxKernel<uint8_t>;
    amx.expanded_product = amx.bf16.product;
    amx.packed_rows = 0;
  }
#elif HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  if (HWY_TARGET == HWY_AVX2 ? has_avx_vnni() : has_avx512_vnni()) {
    Kernels& vnni = sets.emplace_back(plain);
    vnni.name = HWY_TARGET == HWY_AVX2 ? "AVX2_VNNI" : "AVX3_VNNI";
    vnni.int8 = kIntegerKernel<VnniDot>;
  }
#endif
  sets.push_back(plain);
}

}  // namespace plait::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace plait::cpu {

namespace {

std::vector<Kernels> find_runnable() {
  int64_t supported = hwy::SupportedTargets();
#if HWY_ARCH_X86
  // Highway offers this target only on AMD's CPUs, but Intel's with BF16 have all of it too.
  if ((supported & HWY_AVX3_DL) != 0 && has_avx512_bf16()) supported |= HWY_AVX3_ZEN4;
#endif
  std::vector<Kernels> runnable;
  for (int bit = 0; bit < 63; ++bit) {  // Highway gives better targets lower bits.
#define PLAIT_ADD_IF_SUPPORTED(target, space) \
  if ((supported & (target)) == int64_t{1} << bit) space::add_runnable(runnable);
    HWY_VISIT_TARGETS(PLAIT_ADD_IF_SUPPORTED)
#undef PLAIT_ADD_IF_SUPPORTED
  }
  return runnable;
}

}  // namespace

const std::vector<Kernels>& runnable_kernels() {
  static const std::vector<Kernels> kRunnable = find_runnable();
  return kRunnable;
}

}  // namespace plait::cpu
#endif
