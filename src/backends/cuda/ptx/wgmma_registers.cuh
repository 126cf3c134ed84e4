// Warpgroup products whose left operand is in registers, over 16 BF16 columns.
#pragma once

#include "backends/cuda/ptx/hopper.cuh"

namespace plait::cuda {

// clang-format off
#define PLAIT_SUMS8(i) \
  "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3]), \
  "+f"(d[(i) + 4]), "+f"(d[(i) + 5]), "+f"(d[(i) + 6]), "+f"(d[(i) + 7])
#define PLAIT_SUMS32(i) PLAIT_SUMS8(i), PLAIT_SUMS8((i) + 8), PLAIT_SUMS8((i) + 16), PLAIT_SUMS8((i) + 24)
#define PLAIT_TO16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define PLAIT_TO32 PLAIT_TO16 \
  ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define PLAIT_TO64 PLAIT_TO32 \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define PLAIT_TO72 PLAIT_TO64 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define PLAIT_TO80 PLAIT_TO72 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define PLAIT_WGMMA(n, sums, inputs, ...)                                                     \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" sums "}, " inputs \
               ", 1, 1, 1, 0;" : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
// clang-format on

// d [64, 2 · kCount] += a · bᵀ
template <int kCount>
__device__ __forceinline__ void wgmma_from_registers(float (&d)[kCount], const uint32_t (&a)[4],
                                                     uint64_t b) {
  if constexpr (kCount == 4) {
    PLAIT_WGMMA(8, "%0,%1,%2,%3", "{%4,%5,%6,%7}, %8", "+f"(d[0]), "+f"(d[1]), "+f"(d[2]),
                "+f"(d[3]));
  } else if constexpr (kCount == 8) {
    PLAIT_WGMMA(16, "%0,%1,%2,%3,%4,%5,%6,%7", "{%8,%9,%10,%11}, %12", PLAIT_SUMS8(0));
  } else if constexpr (kCount == 16) {
    PLAIT_WGMMA(32, PLAIT_TO16, "{%16,%17,%18,%19}, %20", PLAIT_SUMS8(0), PLAIT_SUMS8(8));
  } else if constexpr (kCount == 32) {
    PLAIT_WGMMA(64, PLAIT_TO32, "{%32,%33,%34,%35}, %36", PLAIT_SUMS32(0));
  } else if constexpr (kCount == 64) {
    PLAIT_WGMMA(128, PLAIT_TO64, "{%64,%65,%66,%67}, %68", PLAIT_SUMS32(0), PLAIT_SUMS32(32));
  } else if constexpr (kCount == 72) {
    PLAIT_WGMMA(144, PLAIT_TO72, "{%72,%73,%74,%75}, %76", PLAIT_SUMS32(0), PLAIT_SUMS32(32),
                PLAIT_SUMS8(64));
  } else {
    static_assert(kCount == 80);
    PLAIT_WGMMA(160, PLAIT_TO80, "{%80,%81,%82,%83}, %84", PLAIT_SUMS32(0), PLAIT_SUMS32(32),
                PLAIT_SUMS8(64), PLAIT_SUMS8(72));
  }
}

#undef PLAIT_WGMMA
#undef PLAIT_TO80
#undef PLAIT_TO72
#undef PLAIT_TO64
#undef PLAIT_TO32
#undef PLAIT_TO16
#undef PLAIT_SUMS32
#undef PLAIT_SUMS8

}  // namespace plait::cuda
