// The wgmma shapes of attention, over tiles laid out as in page.cuh.
#pragma once

#include "backends/cuda/attention/page.cuh"
#include "backends/cuda/ptx/hopper.cuh"

namespace plait::cuda::attn {

// Describes a tile, or a part of it from `address` on. The same strides serve whether its rows are
// the product's rows or columns (queries, keys) or are summed over (values).
template <int kDim>
__device__ __forceinline__ uint64_t tile_operand(uint32_t address) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kGroupStride = uint64_t{Tile<kDim>::kGroupBytes >> 4} << 32;
  constexpr uint64_t kSlabStride = uint64_t{kSlabBytes >> 4} << 16;
  return kSwizzle128 | kGroupStride | kSlabStride | ((address & 0x3ffffU) >> 4);
}

__device__ __forceinline__ uint64_t advance(uint64_t operand, int bytes) {
  return (operand & ~uint64_t{0xffffffffU}) | (static_cast<uint32_t>(operand) + (bytes >> 4));
}

#define PLAIT_ACCUMULATORS_4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define PLAIT_ACCUMULATORS_16(d, i)                                                           \
  PLAIT_ACCUMULATORS_4(d, i), PLAIT_ACCUMULATORS_4(d, i + 4), PLAIT_ACCUMULATORS_4(d, i + 8), \
      PLAIT_ACCUMULATORS_4(d, i + 12)
#define PLAIT_ACCUMULATORS_32(d, i) PLAIT_ACCUMULATORS_16(d, i), PLAIT_ACCUMULATORS_16(d, i + 16)

// d [64, 64] = a [64, 16] · b [64, 16]ᵀ, added to d if `add`.
__device__ __forceinline__ void wgmma_scores(float (&d)[32], uint64_t a, uint64_t b, bool add) {
  asm volatile(
      "{.reg .pred add; setp.ne.b32 add, %34, 0;"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {"
      "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
      "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
      "}, %32, %33, add, 1, 1, 0, 0;}"
      : PLAIT_ACCUMULATORS_32(d, 0)
      : "l"(a), "l"(b), "r"(int{add}));
}

__device__ __forceinline__ void wgmma_scores(float (&d)[32], const uint32_t (&a)[4], uint64_t b,
                                             bool add) {
  asm volatile(
      "{.reg .pred add; setp.ne.b32 add, %37, 0;"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {"
      "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
      "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
      "}, {%32,%33,%34,%35}, %36, add, 1, 1, 0;}"
      : PLAIT_ACCUMULATORS_32(d, 0)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{add}));
}

// d [64, head_dim] += a [64, 16] · b [16, head_dim]
__device__ __forceinline__ void wgmma_outputs(float (&d)[32], const uint32_t (&a)[4], uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {"
      "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
      "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
      "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1;"
      : PLAIT_ACCUMULATORS_32(d, 0)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

__device__ __forceinline__ void wgmma_outputs(float (&d)[64], const uint32_t (&a)[4], uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {"
      "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
      "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"
      "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"
      "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
      "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 1;"
      : PLAIT_ACCUMULATORS_32(d, 0), PLAIT_ACCUMULATORS_32(d, 32)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

__device__ __forceinline__ void wgmma_outputs(float (&d)[128], const uint32_t (&a)[4], uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {"
      "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
      "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"
      "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"
      "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,"
      "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,"
      "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,"
      "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,"
      "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
      "}, {%128,%129,%130,%131}, %132, 1, 1, 1, 1;"
      : PLAIT_ACCUMULATORS_32(d, 0), PLAIT_ACCUMULATORS_32(d, 32), PLAIT_ACCUMULATORS_32(d, 64),
        PLAIT_ACCUMULATORS_32(d, 96)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

#undef PLAIT_ACCUMULATORS_32
#undef PLAIT_ACCUMULATORS_16
#undef PLAIT_ACCUMULATORS_4

}  // namespace plait::cuda::attn
