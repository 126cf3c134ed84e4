// The part of the chunked form that does not depend on S: the conv, T and P. See chunk.cuh.
// Work      For each chunk, a block for each key head, which makes K, Q and the Mixing of its value
//           heads, and a block for each value head, which makes V. Warp w has rows 16w to 16w + 15.
// Order     Fixed within a chunk, and no row reads a later one.
// Roofline  Memory: qkv is read once, and one and a half times as much is written.
#include <cuda_fp16.h>

#include "backends/cuda/gated_delta/chunk.cuh"

namespace plait::cuda::delta {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

using Chunk = PrepareParams::Chunk;

struct HeadGates {
  float beta[kChunkRows];
  float sum[kChunkRows];  // G
};

// A HeadGates for each of the key head's value heads follows.
template <int kKeyDim>
struct Shared {
  union {
    KeyRecord<kKeyDim> keys;
    struct {
      Tile<kChunkRows> t, p;
    } staged;  // Once the keys' products are in registers.
  };
  // FP16: −A below the diagonal squares, and on them the inverses of those of I + A.
  Tile<kChunkRows> system;
  float diagonal[kWarps][16][20];  // −A's diagonal squares, padded against bank conflicts.
  float k_factor[kChunkRows];      // κ
  float q_factor[kChunkRows];      // ρ
};

// Convolves kDim channels, and calls emit(row, piece, eight BF16 outputs) in all threads alike.
template <int kDim, typename Emit>
__device__ void convolve(const Layer& layer, const Chunk& chunk, int first_channel, Emit emit) {
  constexpr int kPieces = kDim / 8;
  constexpr int kRows = kChunkRows * kPieces / kThreads;
  constexpr int kPast = kConvTaps - 1;
  const Span& span = chunk.span;
  const int piece = threadIdx.x % kPieces;
  const int first = threadIdx.x / kPieces * kRows;
  const int channel = first_channel + 8 * piece;

  uint4 inputs[kPast + kRows];
#pragma unroll
  for (int i = 0; i < kPast + kRows; ++i) {
    const int row = first - kPast + i;
    inputs[i] = {};
    if (row >= span.rows || span.position + row < 0) continue;
    const uint16_t* from = i < kPast && row < 0 && chunk.follows_window
                               ? layer.window(span.slot)[layer.window_entry(span.position + row)]
                               : layer.qkv[span.first_row + row];
    inputs[i] = __ldcg(reinterpret_cast<const uint4*>(from + channel));
  }
  float4 taps[8];
#pragma unroll
  for (int c = 0; c < 8; ++c) taps[c] = __ldg(&layer.conv_weight[channel + c]);

  float x[kPast + kRows][8];
#pragma unroll
  for (int i = 0; i < kPast + kRows; ++i) {
    unpack_bf16(inputs[i], x[i]);
    if (i < kPast) continue;
    float y[8];
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      y[c] = conv_silu(taps[c], x[i - 3][c], x[i - 2][c], x[i - 1][c], x[i][c]);
    }
    emit(first + i - kPast, piece, pack_bf16(y));
  }
}

// By one warp, with two rows in each lane.
__device__ void sum_gates(const Layer& layer, const Span& span, int head, HeadGates& gates) {
  const int lane = threadIdx.x % kWarpSize;
  uint16_t a[2], b[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = span.first_row + min(2 * lane + i, span.rows - 1);
    a[i] = __ldcg(layer.a[row] + head);
    b[i] = __ldcg(layer.b[row] + head);
  }
  const Gate gate(layer, head);
  float g[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const bool real = 2 * lane + i < span.rows;
    g[i] = real ? gate.log_decay(a[i]) : 0.0F;
    gates.beta[2 * lane + i] = real ? Gate::beta(b[i]) : 0.0F;
  }
  float through = g[0] + g[1];
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, through, distance);
    if (lane >= distance) through += earlier;
  }
  const float before = __shfl_up_sync(kAllLanes, through, 1);
  const float first = (lane == 0 ? 0.0F : before) + g[0];
  gates.sum[2 * lane] = first;
  gates.sum[2 * lane + 1] = first + g[1];
}

// This warp's rows of left · rightᵀ, up to its diagonal square.
template <int kKeyDim>
__device__ void lower_product(Sums& sums, const Tile<kKeyDim>& left, const Tile<kKeyDim>& right) {
  const int warp = threadIdx.x / kWarpSize;
#pragma unroll
  for (int k = 0; k < kKeyDim / 16; ++k) {
    Fragment rows;
    load_matrices(rows, left.square_down(warp, k));
#pragma unroll
    for (int n = 0; n < kWarps; ++n) {
      if (n > warp) continue;
      Fragment square;
      load_matrices(square, right.square_across(n, k));
      add_square(sums, n, rows, square);
    }
  }
}

// The norm's factor for each of this warp's rows, from the diagonal of tile · tileᵀ.
template <int kKeyDim>
__device__ void store_factors(const Tile<kKeyDim>& tile, float scale, float* factors) {
  const int warp = threadIdx.x / kWarpSize;
  const int quad = threadIdx.x % kWarpSize / 4;
  float upper[4] = {};
  float lower[4] = {};
#pragma unroll
  for (int k = 0; k < kKeyDim / 16; ++k) {
    Fragment rows;
    load_matrices(rows, tile.square_down(warp, k));
    mma_bf16(upper, rows, rows[0], rows[2]);
    mma_bf16(lower, rows, rows[1], rows[3]);
  }
  if (threadIdx.x % 4 != quad / 2) return;
  const bool odd = quad % 2 == 1;
  factors[16 * warp + quad] = quick_rsqrt((odd ? upper[1] : upper[0]) + kKeyEpsilon) * scale;
  factors[16 * warp + quad + 8] = quick_rsqrt((odd ? lower[3] : lower[2]) + kKeyEpsilon) * scale;
}

// The entries of A and of the inverse are at most 1, so FP16 holds them, with three more bits than
// the BF16 that T ends in.
__device__ uint32_t pack_fp16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// sums += left · a square of `right`, in FP16.
__device__ void add_fp16_square(float (&sums)[8], const Fragment& left,
                                const Tile<kChunkRows>& right, int row, int column) {
  Fragment square;
  load_matrices_transposed(square, right.square_down(row, column));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float* d = sums + 4 * half;
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(square[2 * half]),
          "r"(square[2 * half + 1]));
  }
}

__device__ void pack_fp16(const float (&sums)[8], Fragment& fragment) {
#pragma unroll
  for (int i = 0; i < 4; ++i) fragment[i] = pack_fp16(sums[2 * i], sums[2 * i + 1]);
}

// This warp's rows of P and −A, from those of K·Kᵀ and Q·Kᵀ with the norms' factors in.
template <int kKeyDim>
__device__ void apply_decay(const Sums& kk, const Sums& qk, const HeadGates& gates,
                            Shared<kKeyDim>& shared) {
  const int warp = threadIdx.x / kWarpSize;
  const int quad = threadIdx.x % kWarpSize / 4;
  const int place = threadIdx.x % 4;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = 16 * warp + 8 * half + quad;
    const float row_sum = gates.sum[row];
    const float minus_beta = -gates.beta[row];
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      if (n / 2 > warp) {
        shared.staged.p.pair(row, n, place) = 0;
        continue;
      }
      const int column = 8 * n + 2 * place;
      const int at = 4 * n + 2 * half;
      const float2 sums = *reinterpret_cast<const float2*>(gates.sum + column);
      const float m0 = column <= row ? quick_exp(row_sum - sums.x) : 0.0F;
      const float m1 = column < row ? quick_exp(row_sum - sums.y) : 0.0F;
      shared.staged.p.pair(row, n, place) = pack_bf16(qk[at] * m0, qk[at + 1] * m1);
      const float2 a = {minus_beta * kk[at] * m0, minus_beta * kk[at + 1] * m1};
      if (n / 2 < warp) {
        shared.system.pair(row, n, place) = pack_fp16(a.x, a.y);
      } else {
        *reinterpret_cast<float2*>(&shared.diagonal[warp][row % 16][column % 16]) = a;
      }
    }
  }
}

// Inverts this warp's diagonal square by forward substitution, a column in each lane.
__device__ void invert_diagonal(const float (&minus_a)[16][20], Tile<kChunkRows>& system) {
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  float x[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    x[i] = i == lane ? 1.0F : 0.0F;
#pragma unroll
    for (int j = 0; j < i; ++j) x[i] = fmaf(minus_a[i][j], x[j], x[i]);
  }
  if (lane >= 16) return;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    reinterpret_cast<__half*>(&system.piece(16 * warp + i, 2 * warp + lane / 8))[lane % 8] =
        __float2half_rn(x[i]);
  }
}

// This warp's rows of T. With X the inverse, X·(I + A) = I gives each square of a row from those to
// its right: X[w][j] = Σ_m X[w][m] · −A[m][j] · X[j][j]. So no warp needs another's result.
__device__ void solve_rows(const Tile<kChunkRows>& system, const HeadGates& gates,
                           Tile<kChunkRows>& t) {
  const int warp = threadIdx.x / kWarpSize;
  const int quad = threadIdx.x % kWarpSize / 4;
  const int place = threadIdx.x % 4;
  Fragment x[kWarps] = {};
#pragma unroll
  for (int j = kWarps - 1; j >= 0; --j) {
    if (j == warp) load_matrices(x[j], system.square_down(j, j));
    if (j < warp) {
      float sums[8] = {};
#pragma unroll
      for (int m = j + 1; m < kWarps; ++m) {
        if (m <= warp) add_fp16_square(sums, x[m], system, m, j);
      }
      pack_fp16(sums, x[j]);
      float solved[8] = {};
      add_fp16_square(solved, x[j], system, j, j);
      pack_fp16(solved, x[j]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int piece = 2 * j + i / 2;
      const float2 pair = __half22float2(reinterpret_cast<const __half2&>(x[j][i]));
      const float2 beta = *reinterpret_cast<const float2*>(gates.beta + 8 * piece + 2 * place);
      t.pair(16 * warp + i % 2 * 8 + quad, piece, place) =
          pack_bf16(pair.x * beta.x, pair.y * beta.y);
    }
  }
}

__device__ void copy_own_rows(const Tile<kChunkRows>& from, Tile<kChunkRows>& to) {
  constexpr int kPieces = 16 * kChunkRows / 8;
  const int first = threadIdx.x / kWarpSize * kPieces + threadIdx.x % kWarpSize;
#pragma unroll
  for (int i = 0; i < kPieces; i += kWarpSize) to.pieces[first + i] = from.pieces[first + i];
}

template <int kKeyDim>
__device__ void prepare_key_head(const Layer& layer, const Chunk& chunk, int key_head,
                                 KeyRecord<kKeyDim>& record, Mixing* mixings) {
  extern __shared__ uint4 shared_memory[];
  auto& shared = *reinterpret_cast<Shared<kKeyDim>*>(shared_memory);
  auto* all_gates = reinterpret_cast<HeadGates*>(&shared + 1);
  const int warp = threadIdx.x / kWarpSize;

#pragma unroll 1
  for (int query = 0; query < 2; ++query) {
    Tile<kKeyDim>& here = query ? shared.keys.q : shared.keys.k;
    Tile<kKeyDim>& there = query ? record.q : record.k;
    convolve<kKeyDim>(layer, chunk, query ? layer.q_channel(key_head) : layer.k_channel(key_head),
                      [&](int row, int piece, uint4 y) {
                        here.piece(row, piece) = y;
                        there.piece(row, piece) = y;
                      });
  }
  for (int i = warp; i < layer.heads_per_key; i += kWarps) {
    sum_gates(layer, chunk.span, key_head * layer.heads_per_key + i, all_gates[i]);
  }
  __syncthreads();

  store_factors(shared.keys.k, 1.0F, shared.k_factor);
  store_factors(shared.keys.q, rsqrtf(kKeyDim), shared.q_factor);
  Sums kk = {};
  Sums qk = {};
  lower_product(kk, shared.keys.k, shared.keys.k);
  lower_product(qk, shared.keys.q, shared.keys.k);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int row = 16 * warp + threadIdx.x % kWarpSize / 4 + i / 2 % 2 * 8;
    const float column_factor = shared.k_factor[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2];
    kk[i] *= shared.k_factor[row] * column_factor;
    qk[i] *= shared.q_factor[row] * column_factor;
  }

  for (int i = 0; i < layer.heads_per_key; ++i) {
    const HeadGates& gates = all_gates[i];
    Mixing& mixing = mixings[i];
    apply_decay(kk, qk, gates, shared);
    __syncwarp();
    copy_own_rows(shared.staged.p, mixing.p);
    invert_diagonal(shared.diagonal[warp], shared.system);
    if (const int row = threadIdx.x; row < kChunkRows) {
      const float decay = expf(gates.sum[row]);
      mixing.read[row] = shared.k_factor[row] * decay;
      mixing.query[row] = shared.q_factor[row] * decay;
      mixing.write[row] = shared.k_factor[row] * expf(gates.sum[kChunkRows - 1] - gates.sum[row]);
      if (row == kChunkRows - 1) mixing.decay = decay;
    }
    __syncthreads();
    solve_rows(shared.system, gates, shared.staged.t);
    __syncthreads();
    copy_own_rows(shared.staged.t, mixing.t);
  }
}

// By the blocks of all value heads together.
__device__ void snapshot_window(const Layer& layer, const Chunk& chunk, int head) {
  const int pieces = layer.shape.channels() / 8;
  const Rows window = layer.window(chunk.snapshot);
  for (int i = head * kThreads + threadIdx.x; i < (kConvTaps - 1) * pieces;
       i += layer.shape.value_heads * kThreads) {
    const int row = kChunkRows - 1 - i / pieces;
    reinterpret_cast<uint4*>(window[layer.window_entry(row)])[i % pieces] =
        __ldcg(reinterpret_cast<const uint4*>(layer.qkv[chunk.span.first_row + row]) + i % pieces);
  }
}

template <int kKeyDim, int kValueDim>
__global__ void __launch_bounds__(kThreads, 4)
    prepare_kernel(const __grid_constant__ PrepareParams p) {
  // A scan lets its successor start only after its own wait. By then the inputs are complete, and
  // the scan before it has finished with the records that are written here.
  if (!p.beside_scan) wait_for_previous();
  allow_next();
  const Layer& layer = p.layer;
  const GatedDeltaShape& shape = layer.shape;
  const int index = blockIdx.x;
  const Chunk& chunk = p.chunks[index];
  if (const int key_head = blockIdx.y; key_head < shape.key_heads) {
    prepare_key_head(
        layer, chunk, key_head,
        static_cast<KeyRecord<kKeyDim>*>(p.records.keys)[index * shape.key_heads + key_head],
        p.records.mixings + index * shape.value_heads + key_head * layer.heads_per_key);
  } else {
    const int head = key_head - shape.key_heads;
    auto& v = static_cast<Tile<kValueDim>*>(p.records.values)[index * shape.value_heads + head];
    convolve<kValueDim>(layer, chunk, layer.v_channel(head),
                        [&](int row, int piece, uint4 y) { v.piece(row, piece) = y; });
    if (chunk.snapshot != kNoSnapshot) snapshot_window(layer, chunk, head);
  }
  // One block is enough to keep the kernels in order, and the others make room.
  if (blockIdx.x + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y) wait_for_previous();
}

}  // namespace

void prepare(Queue& queue, const PrepareParams& params, int chunks) {
  const Layer& layer = params.layer;
  with_dims(layer.shape, [&](auto key_dim, auto value_dim) {
    queue.launch(
        prepare_kernel<key_dim, value_dim>,
        {.grid = dim3(chunks, layer.shape.key_heads + layer.shape.value_heads),
         .threads = kThreads,
         .shared_bytes = sizeof(Shared<key_dim>) + layer.heads_per_key * sizeof(HeadGates)},
        params);
  });
}

}  // namespace plait::cuda::delta
