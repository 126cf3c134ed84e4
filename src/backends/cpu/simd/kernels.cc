#include "backends/cpu/kernels.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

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

#include "backends/cpu/simd/mixers-inl.h"
#include "backends/cpu/simd/product-inl.h"
#include "backends/cpu/simd/rows-inl.h"

namespace plait::cpu::HWY_NAMESPACE {

const Kernels& kernels() {
  static const Kernels kKernels{.name = hwy::TargetName(HWY_TARGET),
                                .tile_rows = kTileRows,
                                .tile_element_bytes = sizeof(TileElement),
                                .pack_row = pack_row,
                                .product = product,
                                .widen_e4m3 = widen_e4m3,
                                .quantize = quantize,
                                .add_scaled = add_scaled,
                                .store_sums = store_sums,
                                .store_gated = store_gated,
                                .widen = widen,
                                .narrow = narrow,
                                .blend = blend,
                                .add_bf16 = add_bf16,
                                .rms_norm = rms_norm,
                                .argmax = argmax,
                                .sum_exp = sum_exp,
                                .read_through = read_through,
                                .norm_rope = norm_rope,
                                .softmax_page = softmax_page,
                                .ragged_product = ragged_product,
                                .convolve = convolve,
                                .unit_norm = unit_norm,
                                .delta_rule = delta_rule,
                                .gated_norm = gated_norm};
  return kKernels;
}

}  // namespace plait::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace plait::cpu {

std::vector<const Kernels*> runnable_kernels() {
  const int64_t supported = hwy::SupportedTargets();
  std::vector<const Kernels*> runnable;
  for (int bit = 0; bit < 63; ++bit) {  // Highway gives better targets lower bits.
#define PLAIT_ADD_IF_SUPPORTED(target, space) \
  if ((supported & (target)) == int64_t{1} << bit) runnable.push_back(&space::kernels());
    HWY_VISIT_TARGETS(PLAIT_ADD_IF_SUPPORTED)
#undef PLAIT_ADD_IF_SUPPORTED
  }
  return runnable;
}

}  // namespace plait::cpu
#endif
