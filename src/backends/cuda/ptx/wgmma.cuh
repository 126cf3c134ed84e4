// Warpgroup products of operands in shared memory, over 32 bytes of K.
#pragma once

#include <type_traits>

#include "backends/cuda/ptx/hopper.cuh"

namespace plait::cuda {

// clang-format off
#define PLAIT_OUT4(c, i) c(d[i]), c(d[(i) + 1]), c(d[(i) + 2]), c(d[(i) + 3])
#define PLAIT_OUT8(c, i) PLAIT_OUT4(c, i), PLAIT_OUT4(c, (i) + 4)
#define PLAIT_OUT16(c, i) PLAIT_OUT8(c, i), PLAIT_OUT8(c, (i) + 8)
#define PLAIT_OUT32(c, i) PLAIT_OUT16(c, i), PLAIT_OUT16(c, (i) + 16)
#define PLAIT_OUT64(c, i) PLAIT_OUT32(c, i), PLAIT_OUT32(c, (i) + 32)
#define PLAIT_FIRST32 \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17," \
  "%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define PLAIT_SECOND32 \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define PLAIT_WGMMA(n, operands, outputs)                                                      \
  if constexpr (std::is_integral_v<Sum>) {                                                     \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.s32.s8.s8 " operands ";"          \
                 : outputs("+r", 0) : "l"(a), "l"(b), "n"(int{kAdds}));                        \
  } else if constexpr (kBytes) {                                                               \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 " operands ", 1, 1;" \
                 : outputs("+f", 0) : "l"(a), "l"(b), "n"(int{kAdds}));                        \
  } else {                                                                                     \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 " operands          \
                 ", 1, 1, 0, 0;" : outputs("+f", 0) : "l"(a), "l"(b), "n"(int{kAdds}));        \
  }
// clang-format on

// d [64, 2 · kCount] = a · bᵀ, plus d if kAdds. Bytes are INT8 if the sums are integers, else FP8.
template <bool kBytes, bool kAdds, typename Sum, int kCount>
__device__ __forceinline__ void wgmma(Sum (&d)[kCount], uint64_t a, uint64_t b) {
  if constexpr (kCount == 4) {
    PLAIT_WGMMA(8, "{%0,%1,%2,%3}, %4, %5, %6", PLAIT_OUT4)
  } else if constexpr (kCount == 8) {
    PLAIT_WGMMA(16, "{%0,%1,%2,%3,%4,%5,%6,%7}, %8, %9, %10", PLAIT_OUT8)
  } else if constexpr (kCount == 16) {
    PLAIT_WGMMA(32, "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, %16, %17, %18",
                PLAIT_OUT16)
  } else if constexpr (kCount == 32) {
    PLAIT_WGMMA(64, "{" PLAIT_FIRST32 "}, %32, %33, %34", PLAIT_OUT32)
  } else {
    static_assert(kCount == 64);
    PLAIT_WGMMA(128, "{" PLAIT_FIRST32 "," PLAIT_SECOND32 "}, %64, %65, %66", PLAIT_OUT64)
  }
}

#undef PLAIT_WGMMA
#undef PLAIT_SECOND32
#undef PLAIT_FIRST32
#undef PLAIT_OUT64
#undef PLAIT_OUT32
#undef PLAIT_OUT16
#undef PLAIT_OUT8
#undef PLAIT_OUT4

template <int kCount>
__device__ __forceinline__ void pin_registers(int (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

// Starts d = a · bᵀ, plus d if kAdds, over one swizzled block of 128 bytes. These partial sums have
// the same bits whatever the size of b, and whichever operand holds the weights.
template <bool kBytes, bool kAdds = false, typename Sum, int kCount>
__device__ __forceinline__ void start_block(Sum (&d)[kCount], uint32_t a, uint32_t b) {
  const uint64_t left = swizzled_operand(a);
  const uint64_t right = swizzled_operand(b);
  wgmma<kBytes, kAdds>(d, left, right);
  wgmma<kBytes, true>(d, left + 2, right + 2);
  wgmma<kBytes, true>(d, left + 4, right + 4);
  wgmma<kBytes, true>(d, left + 6, right + 6);
}

template <bool kBytes, typename Sum, int kCount>
__device__ __forceinline__ void multiply_block(Sum (&d)[kCount], uint32_t a, uint32_t b) {
  pin_registers(d);
  wgmma_begin();
  start_block<kBytes>(d, a, b);
  wgmma_commit();
  wgmma_wait<0>();
  pin_registers(d);
}

// Starts d0 = a0 · b0ᵀ and d1 = a1 · b1ᵀ, which end together.
template <bool kBytes, typename Sum, int kCount>
__device__ __forceinline__ void start_two_blocks(Sum (&d0)[kCount], uint32_t a0, uint32_t b0,
                                                 Sum (&d1)[kCount], uint32_t a1, uint32_t b1) {
  pin_registers(d0);
  pin_registers(d1);
  wgmma_begin();
  start_block<kBytes>(d0, a0, b0);
  start_block<kBytes>(d1, a1, b1);
  wgmma_commit();
}

template <typename Sum, int kCount>
__device__ __forceinline__ void end_two_blocks(Sum (&d0)[kCount], Sum (&d1)[kCount]) {
  wgmma_wait<0>();
  pin_registers(d0);
  pin_registers(d1);
}

template <bool kBytes, typename Sum, int kCount>
__device__ __forceinline__ void multiply_two_blocks(Sum (&d0)[kCount], uint32_t a0, uint32_t b0,
                                                    Sum (&d1)[kCount], uint32_t a1, uint32_t b1) {
  start_two_blocks<kBytes>(d0, a0, b0, d1, a1, b1);
  end_two_blocks(d0, d1);
}

}  // namespace plait::cuda
