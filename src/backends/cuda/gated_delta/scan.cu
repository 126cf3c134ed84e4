// The part of the chunked form that runs a chunk after another, and the gated norm. See chunk.cuh.
// Work      A block for each value head of each prompt. Everything is transposed, so that Sᵀ stays
//           in accumulators and each product's result is the next one's left operand: warp w has
//           value columns 16w to 16w + 15, and needs no other warp until the norm.
// Order     Fixed within a chunk.
// Roofline  Tensor cores: at 128 × 128 a chunk is 8.4 MFLOP, 2,048 cycles of one multiprocessor.
#include "backends/cuda/gated_delta/chunk.cuh"

namespace plait::cuda::delta {
namespace {

template <int kKeyDim, int kValueDim>
struct Stage {
  KeyRecord<kKeyDim> keys;
  Tile<kValueDim> values;  // V, then O.
  Mixing mixing;
};

// On Hopper one chunk is fetched while the next older is multiplied and the oldest is normalised.
// Other GPUs have shared memory for one.
template <bool kHopper>
constexpr int kStages = kHopper ? 3 : 1;

// Where a block's records are.
template <int kKeyDim, int kValueDim>
class Source {
 public:
  using Target = Stage<kKeyDim, kValueDim>;

  __device__ Source(const ScanParams& p, int first_chunk, int head)
      : key_heads_(p.layer.shape.key_heads),
        heads_(p.layer.shape.value_heads),
        keys_(static_cast<const KeyRecord<kKeyDim>*>(p.records.keys) + first_chunk * key_heads_ +
              head / p.layer.heads_per_key),
        values_(static_cast<const Tile<kValueDim>*>(p.records.values) + first_chunk * heads_ +
                head),
        mixings_(p.records.mixings + first_chunk * heads_ + head) {}

  // Calls copy(shared address, global address, bytes) for each part of the stage.
  template <typename Copy>
  __device__ void fetch(int chunk, Target& stage, Copy copy) const {
    copy(shared_address(&stage.keys), keys_ + chunk * key_heads_, sizeof(stage.keys));
    copy(shared_address(&stage.values), values_ + chunk * heads_, sizeof(stage.values));
    copy(shared_address(&stage.mixing), mixings_ + chunk * heads_, sizeof(stage.mixing));
  }

 private:
  int key_heads_;
  int heads_;
  const KeyRecord<kKeyDim>* keys_;
  const Tile<kValueDim>* values_;
  const Mixing* mixings_;
};

// Step 5 of the contract. A thread has eight columns of every sixteenth row.
template <int kValueDim>
class GatedNorm {
 public:
  static constexpr int kPasses = kChunkRows / 16;

  __device__ GatedNorm(const Layer& layer, const Span& span, int head)
      : layer_(layer), span_(span), column_(head * kValueDim + 8 * piece()) {
#pragma unroll
    for (int i = 0; i < 8; ++i) weights_[i] = layer.norm.weight[8 * piece() + i];
  }

  __device__ void fetch_gates(int chunk) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = span_.first_row + min(chunk * kChunkRows + tile_row(pass), span_.rows - 1);
      z_[pass] = __ldcs(reinterpret_cast<const uint4*>(layer_.z[row] + column_));
    }
  }

  // Writes nothing for chunk −1.
  template <int kFirstPass = 0, int kEndPass = kPasses>
  __device__ void write(int chunk, Tile<kValueDim>& outputs) const {
#pragma unroll
    for (int pass = kFirstPass; pass < kEndPass; ++pass) {
      float o[8], z[8];
      unpack_bf16(outputs.piece(tile_row(pass), piece()), o);
      unpack_bf16(z_[pass], z);
      float squares = 0;
#pragma unroll
      for (const float value : o) squares = fmaf(value, value, squares);
      const float scale =
          quick_rsqrt(fmaf(lane_sum<kPieces>(squares), 1.0F / kValueDim, layer_.norm.epsilon));
#pragma unroll
      for (int i = 0; i < 8; ++i) o[i] = o[i] * scale * (weights_[i] * quick_silu(z[i]));
      const uint4 packed = pack_bf16(o);
      const int row = chunk * kChunkRows + tile_row(pass);
      if (row >= 0 && row < span_.rows) {
        *reinterpret_cast<uint4*>(layer_.out[span_.first_row + row] + column_) = packed;
      }
    }
  }

 private:
  static constexpr int kPieces = kValueDim / 8;

  __device__ static int piece() { return threadIdx.x % kPieces; }
  __device__ static int tile_row(int pass) { return 16 * pass + threadIdx.x / kPieces; }

  const Layer& layer_;
  Span span_;
  int column_;
  float weights_[8];
  uint4 z_[kPasses] = {};
};

// The coefficients of the two chunk rows that sums 2i and 2i + 1 belong to.
__device__ float2 coefficients(const float* of_rows, int i) {
  return reinterpret_cast<const float2*>(of_rows)[i / 2 * 4 + threadIdx.x % 4];
}

__device__ void pack_sums(const Sums& sums, Fragment* fragments) {
#pragma unroll
  for (int i = 0; i < 16; ++i) fragments[i / 4][i % 4] = pack_bf16(sums[2 * i], sums[2 * i + 1]);
}

// Moves Sᵀ over one chunk, and leaves O in place of V. `meanwhile(0)` and `meanwhile(1)` run while
// the two longest products do.
template <bool kHopper, int kKeyDim, int kValueDim, typename Meanwhile>
__device__ void advance(Sums (&s)[kKeyDim / kPanelColumns], Stage<kKeyDim, kValueDim>& stage,
                        Meanwhile meanwhile) {
  using Tensor = Products<kHopper>;
  constexpr int kPanels = kKeyDim / kPanelColumns;
  const int warp = threadIdx.x / kWarpSize;
  const Mixing& mixing = stage.mixing;

  Fragment rounded[kKeyDim / 16];
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) pack_sums(s[panel], rounded + 4 * panel);
  Sums u, o;
  Tensor::by_rows(u, rounded, stage.keys.k, false);
  meanwhile(std::integral_constant<int, 0>{});
  Tensor::by_rows(o, rounded, stage.keys.q, false);
  meanwhile(std::integral_constant<int, 1>{});
  Tensor::finish(u);
  Tensor::finish(o);

  Fragment errors[4];
#pragma unroll
  for (int square = 0; square < 4; ++square) {
    load_matrices_transposed(errors[square], stage.values.square_across(square, warp));
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float2 read = coefficients(mixing.read, i);
    uint32_t& pair = errors[i / 4][i % 4];
    pair = pack_bf16(fmaf(-read.x, u[2 * i], bf16_low(pair)),
                     fmaf(-read.y, u[2 * i + 1], bf16_high(pair)));
  }
  Tensor::by_rows(u, errors, mixing.t, false);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float2 query = coefficients(mixing.query, i);
    o[2 * i] *= query.x;
    o[2 * i + 1] *= query.y;
  }
  const float decay = mixing.decay;
#pragma unroll
  for (Sums& panel : s) {
#pragma unroll
    for (float& value : panel) value *= decay;
  }
  Tensor::finish(u);

  Fragment updates[4], writes[4];
  pack_sums(u, updates);
  Tensor::by_rows(o, updates, mixing.p, true);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float2 write = coefficients(mixing.write, i);
    writes[i / 4][i % 4] = pack_bf16(u[2 * i] * write.x, u[2 * i + 1] * write.y);
  }
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    Tensor::by_columns(s[panel], writes, stage.keys.k, panel);
  }
  Tensor::template finish<kPanels>(o);
  Fragment outputs[4];
  pack_sums(o, outputs);
  if constexpr (!kHopper) __syncwarp();  // A lane overwrites values that others have read.
#pragma unroll
  for (int square = 0; square < 4; ++square) {
    store_transposed<kHopper>(stage.values, square, warp, outputs[square]);
  }
#pragma unroll
  for (Sums& panel : s) Tensor::finish(panel);
}

// `after(chunk)` runs when S has passed a chunk.
template <int kKeyDim, int kValueDim, typename After>
__device__ void scan_pipelined([[maybe_unused]] Sums (&s)[kKeyDim / kPanelColumns],
                               [[maybe_unused]] Stage<kKeyDim, kValueDim>* stages,
                               [[maybe_unused]] const Source<kKeyDim, kValueDim>& source,
                               [[maybe_unused]] GatedNorm<kValueDim>& norm,
                               [[maybe_unused]] int chunks, [[maybe_unused]] After after) {
#if PLAIT_HOPPER
  constexpr int kCount = kStages<true>;
  __shared__ uint64_t filled[kCount];
  const auto fetch = [&](int chunk) {
    const uint32_t barrier = shared_address(&filled[chunk % kCount]);
    barrier_expect(barrier, sizeof(*stages));
    source.fetch(chunk, stages[chunk % kCount], [&](uint32_t to, const void* from, uint32_t bytes) {
      bulk_load(to, from, bytes, barrier);
    });
  };
  if (threadIdx.x == 0) {
    for (uint64_t& barrier : filled) barrier_init(shared_address(&barrier), 1);
    fence_async_proxy();
    fetch(0);
  }
  __syncthreads();
  for (int chunk = 0; chunk < chunks; ++chunk) {
    if (threadIdx.x == 0 && chunk + 1 < chunks) fetch(chunk + 1);
    barrier_wait(shared_address(&filled[chunk % kCount]), chunk / kCount % 2);
    Tile<kValueDim>& earlier = stages[(chunk + kCount - 1) % kCount].values;
    advance<true>(s, stages[chunk % kCount], [&](auto half) {
      norm.template write<2 * half, 2 * half + 2>(chunk - 1, earlier);
      if (half == 1) norm.fetch_gates(chunk);
    });
    after(chunk);
    fence_async_proxy();
    __syncthreads();
  }
  norm.write(chunks - 1, stages[(chunks - 1) % kCount].values);
#endif
}

template <int kKeyDim, int kValueDim, typename After>
__device__ void scan_in_turn(Sums (&s)[kKeyDim / kPanelColumns], Stage<kKeyDim, kValueDim>& stage,
                             const Source<kKeyDim, kValueDim>& source, GatedNorm<kValueDim>& norm,
                             int chunks, After after) {
  for (int chunk = 0; chunk < chunks; ++chunk) {
    source.fetch(chunk, stage, [](uint32_t to, const void* from, uint32_t bytes) {
      for (uint32_t at = 16 * threadIdx.x; at < bytes; at += 16 * blockDim.x) {
        copy_async(to + at, static_cast<const std::byte*>(from) + at);
      }
    });
    commit_copies();
    norm.fetch_gates(chunk);
    wait_copies<0>();
    __syncthreads();
    advance<false>(s, stage, [](auto) {});
    after(chunk);
    __syncthreads();
    norm.write(chunk, stage.values);
    __syncthreads();
  }
}

// Calls body(state, f16) for a head's unit, as its type lays it out.
template <int kKeyDim, int kValueDim, typename Body>
__device__ void with_state(std::byte* unit, DType dtype, Body body) {
  if (dtype == DType::kF32) {
    body(*reinterpret_cast<HeadState<kKeyDim, kValueDim, false>*>(unit), false);
  } else if (dtype == DType::kF16) {
    body(*reinterpret_cast<HeadState<kKeyDim, kValueDim, true>*>(unit), true);
  } else {
    body(*reinterpret_cast<HeadState<kKeyDim, kValueDim, true>*>(unit), false);
  }
}

template <bool kHopper, int kKeyDim, int kValueDim>
__global__ void __launch_bounds__(2 * kValueDim, 1)
    scan_kernel(const __grid_constant__ ScanParams p) {
  extern __shared__ uint4 shared_memory[];
  auto* stages = reinterpret_cast<Stage<kKeyDim, kValueDim>*>(
      shared_memory + -shared_address(shared_memory) % kTileAlignment / sizeof(uint4));
  const Layer& layer = p.layer;
  const int head = blockIdx.x;
  const Span span = p.runs[blockIdx.y].span;
  const Source<kKeyDim, kValueDim> source(p, p.runs[blockIdx.y].first_chunk, head);
  GatedNorm<kValueDim> norm(layer, span, head);
  const DType dtype = layer.shape.state_dtype;
  std::byte* unit = layer.slots.unit(layer.matrices, span.slot, head);
  wait_for_previous();
  allow_next();  // Only now: the next `prepare` relies on the wait above.

  Sums s[kKeyDim / kPanelColumns] = {};
  const auto elements = [&](int piece, int pieces) {
    const int first = piece * (kKeyDim / 2 / pieces);
    return &s[first / 32][first % 32];
  };
  if (span.position > 0) {
    with_state<kKeyDim, kValueDim>(unit, dtype, [&]<typename State>(State& state, bool f16) {
#pragma unroll
      for (int n = 0; n < State::kPieces; ++n) {
        State::unpack(__ldcg(state.own(n)), f16, elements(n, State::kPieces));
      }
    });
  }
  const auto store = [&]<typename State>(State& state, bool f16) {
#pragma unroll
    for (int n = 0; n < State::kPieces; ++n) {
      *state.own(n) = State::pack(elements(n, State::kPieces), f16);
    }
  };
  const auto round = [&](bool f16) {
#pragma unroll
    for (Sums& panel : s) {
#pragma unroll
      for (int i = 0; i < 32; i += 2) round_state(panel[i], panel[i + 1], f16);
    }
  };
  const auto end_chunk = [&](int chunk) {
    const int slot = p.snapshots[p.runs[blockIdx.y].first_chunk + chunk];
    if (slot != kNoSnapshot) {
      with_state<kKeyDim, kValueDim>(layer.slots.unit(layer.matrices, slot, head), dtype, store);
    }
    if (dtype == DType::kF32) return;
    dtype == DType::kF16 ? round(true) : round(false);
  };
  const int chunks = ceil_div(span.rows, kChunkRows);
  if constexpr (kHopper) {
    scan_pipelined(s, stages, source, norm, chunks, end_chunk);
  } else {
    scan_in_turn(s, *stages, source, norm, chunks, end_chunk);
  }

  with_state<kKeyDim, kValueDim>(unit, dtype, [&](auto& state, bool f16) {
    store(state, f16);
    // The matrix is up to date, so the log entries that generation will apply must do nothing.
    for (int i = 0; i < ((span.position + span.rows) & (kLogPeriod - 1)); ++i) {
      if (threadIdx.x < kKeyDim) state.log[i].k[threadIdx.x] = 0;
      if (threadIdx.x < kValueDim) state.log[i].u[threadIdx.x] = 0;
      if (threadIdx.x == 0) state.log[i].decay = 1;
    }
  });
}

}  // namespace

void scan(Queue& queue, const ScanParams& params, int runs) {
  with_dims(params.layer.shape, [&](auto key_dim, auto value_dim) {
    static_assert(kStages<false> * sizeof(Stage<key_dim, value_dim>) + kTileAlignment <=
                  kPortableSharedBytes);
    const int stages = queue.hopper() ? kStages<true> : kStages<false>;
    queue.launch(queue.hopper() ? scan_kernel<true, key_dim, value_dim>
                                : scan_kernel<false, key_dim, value_dim>,
                 {.grid = dim3(params.layer.shape.value_heads, runs),
                  .threads = 2 * value_dim,
                  .shared_bytes = stages * sizeof(Stage<key_dim, value_dim>) + kTileAlignment},
                 params);
  });
}

}  // namespace plait::cuda::delta
