// Tiles of 64 rows of 16-bit elements, and the tensor-core products that read them.
//
// A tile is made of panels of 64 columns, each swizzled as wgmma wants (see swizzled_operand),
// which also keeps ldmatrix free of bank conflicts. A warp accumulates 16 × 64 in 32 floats a
// thread: quad g, place t holds columns 8n + 2t and the next at [4n] for row g, and at [4n + 2] for
// row g + 8.
#pragma once

#include "backends/cuda/ptx/hopper.cuh"

namespace plait::cuda::delta {

inline constexpr int kTileRows = 64;
inline constexpr int kPanelColumns = 64;
inline constexpr int kPanelBytes = kTileRows * kPanelColumns * 2;
inline constexpr int kTileAlignment = 1024;

// A piece is eight columns, and a square is 16 × 16.
__device__ __forceinline__ int piece_offset(int row, int piece) {
  return piece / 8 * kPanelBytes + row * 128 + ((piece ^ row) & 7) * 16;
}

template <int kColumns>
struct Tile {
  uint4 pieces[kTileRows * kColumns / 8];

  __device__ uint4& piece(int row, int index) { return pieces[piece_offset(row, index) / 16]; }

  // Columns 8 · index + 2 · place and the next.
  __device__ uint32_t& pair(int row, int index, int place) {
    return reinterpret_cast<uint32_t*>(&piece(row, index))[place];
  }

  // This lane's address for moving a square as four matrices: down first, or across first.
  __device__ uint32_t square_down(int row, int column) const {
    const int lane = threadIdx.x % kWarpSize;
    return shared_address(this) + piece_offset(16 * row + lane % 16, 2 * column + lane / 16);
  }
  __device__ uint32_t square_across(int row, int column) const {
    const int lane = threadIdx.x % kWarpSize;
    return shared_address(this) +
           piece_offset(16 * row + lane % 8 + lane / 16 * 8, 2 * column + lane / 8 % 2);
  }
};

using Sums = float[32];
using Fragment = uint32_t[4];  // 16 × 16, as the left operand. Element i pairs sums 2i and 2i + 1.

// Columns 16 · square on of `sums` += left · right, where `right` holds two operands of 16 × 8.
__device__ __forceinline__ void add_square(Sums& sums, int square, const Fragment& left,
                                           const Fragment& right) {
  auto* eighths = reinterpret_cast<float (*)[4]>(sums);
  mma_bf16(eighths[2 * square], left, right[0], right[1]);
  mma_bf16(eighths[2 * square + 1], left, right[2], right[3]);
}

#if PLAIT_HOPPER
template <bool kTransposeRight>
__device__ __forceinline__ void wgmma_64x64(Sums& d, const Fragment& a, uint64_t b, bool add) {
  asm volatile(
      "{\n"
      ".reg .pred add;\n"
      "setp.ne.b32 add, %37, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
      "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,"
      "%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, add, 1, 1, %38;\n"
      "}"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]),
        "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]),
        "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]),
        "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]),
        "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{add}),
        "n"(int{kTransposeRight}));
}
#endif

// Products with the left operand in registers. wgmma and mma.sync lay registers out alike, so one
// kernel serves both. With wgmma a product only starts, and its sums are there after `finish`.
template <bool kWgmma>
struct Products {
  // sums (+)= left · rightᵀ
  template <int kColumns>
  __device__ static void by_rows(Sums& sums, const Fragment (&left)[kColumns / 16],
                                 const Tile<kColumns>& right, bool add) {
    if constexpr (kWgmma) {
#if PLAIT_HOPPER
      const uint64_t operand = swizzled_operand(shared_address(&right));
      begin(sums);
#pragma unroll
      for (int k = 0; k < kColumns / 16; ++k) {
        const int offset = k / 4 * kPanelBytes + k % 4 * 32;
        wgmma_64x64<false>(sums, left[k], operand + offset / 16, add || k > 0);
      }
      wgmma_commit();
#endif
    } else {
#pragma unroll
      for (float& sum : sums) sum = add ? sum : 0.0F;
#pragma unroll
      for (int k = 0; k < kColumns / 16; ++k) {
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          Fragment square;
          load_matrices(square, right.square_across(n, k));
          add_square(sums, n, left[k], square);
        }
      }
    }
  }

  // sums += left · one panel of right
  template <int kColumns>
  __device__ static void by_columns(Sums& sums, const Fragment (&left)[4],
                                    const Tile<kColumns>& right, int panel) {
    if constexpr (kWgmma) {
#if PLAIT_HOPPER
      const uint64_t operand = swizzled_operand(shared_address(&right));
      begin(sums);
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const int offset = panel * kPanelBytes + k * 16 * 128;
        wgmma_64x64<true>(sums, left[k], operand + offset / 16, true);
      }
      wgmma_commit();
#endif
    } else {
#pragma unroll
      for (int k = 0; k < 4; ++k) {
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          Fragment square;
          load_matrices_transposed(square, right.square_down(k, 4 * panel + n));
          add_square(sums, n, left[k], square);
        }
      }
    }
  }

  // Waits for all products but the last kPending.
  template <int kPending = 0>
  __device__ static void finish([[maybe_unused]] Sums& sums) {
#if PLAIT_HOPPER
    if constexpr (kWgmma) {
      wgmma_wait<kPending>();
      pin_registers(sums);
    }
#endif
  }

 private:
#if PLAIT_HOPPER
  __device__ static void begin(Sums& sums) {
    pin_registers(sums);
    wgmma_begin();
  }
#endif
};

// Stores a fragment's transpose as a square of the tile.
template <bool kHopper, int kColumns>
__device__ __forceinline__ void store_transposed(Tile<kColumns>& tile, int row, int column,
                                                 const Fragment& fragment) {
  if constexpr (kHopper) {
#if PLAIT_HOPPER
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(
                     tile.square_across(row, column)),
                 "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
                 : "memory");
#endif
  } else {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      tile.pair(16 * row + i / 2 * 8 + lane / 4, 2 * column + i % 2, lane % 4) =
          transposed(fragment[i]);
    }
  }
}

}  // namespace plait::cuda::delta
