// Gated DeltaNet for generating rows: conv, norms, recurrence and gated norm in one kernel.
// Work      A block for each sequence and value head, with S in registers. The state is fetched,
//           and its log applied, before the input projection has finished.
// Order     A thread sums its quarter of the keys ascending, then its quad combines. Every row runs
//           the same code on the same S, whether that came from the log or from the row before.
// Roofline  Memory: at 128 × 128, an FP32 head reads 64 KiB and writes an eighth of that on
// average.
#include "backends/cuda/gated_delta/layer.cuh"
#include "backends/cuda/ptx/hopper.cuh"

namespace plait::cuda::delta {
namespace {

struct RecurrenceParams {
  Layer layer;
  int seqs;
  int prefetch_distance;  // In blocks.
};

// The first warps each prepare one of a row's inputs.
enum Role { kQuery, kKey, kValue, kGates };

// The positions that the stored matrix covers when so many are settled.
__device__ int covered(int settled) { return settled & -kLogPeriod; }

// Within each 16 keys, a thread's four lie together.
__device__ int key_place(int key) { return (key & ~14) | (key & 6) << 1 | (key & 8) >> 2; }

// A row's inputs, after step 3 of the contract.
template <int kKeyDim, int kValueDim>
struct alignas(16) Token {
  float unit[2][kKeyDim];  // q and k, by Role.
  float v[kValueDim];
  uint16_t z[kValueDim];
  float beta;
  float decay;
};

// The conv of four adjacent channels.
class Conv {
 public:
  __device__ void start(const Layer& layer, const SeqInfo& seq, Rows window, int channel,
                        int position) {
#pragma unroll
    for (int i = 0; i < 4; ++i) taps_[i] = layer.conv_weight[channel + i];
#pragma unroll
    for (int i = 0; i < kConvTaps - 1; ++i) {
      const int earlier = position - (kConvTaps - 1) + i;
      if (earlier < 0) continue;
      const uint16_t* from = position == seq.start ? window[layer.window_entry(earlier)]
                                                   : layer.qkv[seq.first_row + earlier - seq.start];
      past_[i] = *reinterpret_cast<const uint2*>(from + channel);
    }
  }

  __device__ void next(uint2 input, float (&y)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto at = [i](uint2 four) {
        const uint32_t pair = i < 2 ? four.x : four.y;
        return i % 2 == 0 ? bf16_low(pair) : bf16_high(pair);
      };
      y[i] = round_bf16(conv_silu(taps_[i], at(past_[0]), at(past_[1]), at(past_[2]), at(input)));
    }
    past_[0] = past_[1];
    past_[1] = past_[2];
    past_[2] = input;
  }

 private:
  float4 taps_[4] = {};
  uint2 past_[kConvTaps - 1] = {};
};

// A thread's share of S: two value columns, for a quarter of the keys.
template <int kKeyDim>
struct Columns {
  float4 s[kKeyDim / 8];

  // Keys 16i to 16i + 15 of a vector in key_place order.
  __device__ static float4 own_keys(const float* vector, int i) {
    return reinterpret_cast<const float4*>(vector)[4 * i + threadIdx.x % 4];
  }

  __device__ void apply(float decay, const float* k, float2 u) {
    const auto update = [&](float4& part, float k0, float k1) {
      part = {fmaf(k0, u.x, part.x * decay), fmaf(k1, u.x, part.y * decay),
              fmaf(k0, u.y, part.z * decay), fmaf(k1, u.y, part.w * decay)};
    };
#pragma unroll
    for (int i = 0; i < kKeyDim / 16; ++i) {
      const float4 keys = own_keys(k, i);
      update(s[2 * i], keys.x, keys.y);
      update(s[2 * i + 1], keys.z, keys.w);
    }
  }

  struct Products {
    float2 k;   // Sᵀk
    float2 q;   // Sᵀq
    float k_q;  // k·q
  };

  __device__ Products products(const float* k, const float* q) const {
    const auto add = [](float2& sum, float4 part, float x0, float x1) {
      sum = {fmaf(part.y, x1, fmaf(part.x, x0, sum.x)), fmaf(part.w, x1, fmaf(part.z, x0, sum.y))};
    };
    Products sums{};
#pragma unroll
    for (int i = 0; i < kKeyDim / 16; ++i) {
      const float4 ks = own_keys(k, i);
      const float4 qs = own_keys(q, i);
      add(sums.k, s[2 * i], ks.x, ks.y);
      add(sums.k, s[2 * i + 1], ks.z, ks.w);
      add(sums.q, s[2 * i], qs.x, qs.y);
      add(sums.q, s[2 * i + 1], qs.z, qs.w);
      sums.k_q += fmaf(ks.w, qs.w, fmaf(ks.z, qs.z, fmaf(ks.y, qs.y, ks.x * qs.x)));
    }
    return {{lane_sum<4>(sums.k.x), lane_sum<4>(sums.k.y)},
            {lane_sum<4>(sums.q.x), lane_sum<4>(sums.q.y)},
            lane_sum<4>(sums.k_q)};
  }
};

// Step 2 of the contract, by a warp whose lanes hold four elements each.
template <int kKeyDim>
__device__ void store_normalized(const float (&y)[4], float factor, float* to) {
  const int first = 4 * (threadIdx.x % kWarpSize);
  const float squares = fmaf(y[3], y[3], fmaf(y[2], y[2], fmaf(y[1], y[1], y[0] * y[0])));
  const float scale = quick_rsqrt(lane_sum<kKeyDim / 4>(squares) + kKeyEpsilon) * factor;
  if (first >= kKeyDim) return;
  *reinterpret_cast<float2*>(to + key_place(first)) = {y[0] * scale, y[1] * scale};
  *reinterpret_cast<float2*>(to + key_place(first + 2)) = {y[2] * scale, y[3] * scale};
}

// Two blocks on a multiprocessor cannot keep memory busy while they compute, so each has the state
// of a later block brought to L2.
template <typename State>
__device__ void prefetch_later_state([[maybe_unused]] const RecurrenceParams& p) {
#if PLAIT_HOPPER
  const int later = blockIdx.y * gridDim.x + blockIdx.x + p.prefetch_distance;
  if (p.prefetch_distance == 0 || later >= gridDim.x * p.seqs) return;
  const SeqInfo seq = p.layer.seqs[later / gridDim.x];
  if (seq.slot == kPaddingSlot) return;
  const int logged = seq.start - covered(seq.start - seq.recalled);
  bulk_prefetch(p.layer.slots.unit(p.layer.matrices, seq.slot, later % gridDim.x),
                sizeof(State::matrix) + logged * sizeof(State::log[0]));
#endif
}

// In a large batch, the states that have streamed through L2 have pushed the first row's inputs out
// of it. They come back while the log is applied.
__device__ void prefetch_conv_inputs(const Layer& layer, const SeqInfo& seq, Rows window,
                                     int channel) {
#pragma unroll
  for (int back = 1; back < kConvTaps; ++back) {
    prefetch_to_l2(window[layer.window_entry(seq.start - back)] + channel);
  }
  prefetch_to_l2(layer.qkv[seq.first_row] + channel);
}

// Likewise, by a warp.
template <int kValueDim>
__device__ void prefetch_gates(const Layer& layer, int row, int head) {
  const int lane = threadIdx.x % kWarpSize;
  prefetch_to_l2(layer.z[row] + head * kValueDim + min(4 * lane, kValueDim - 4));
  prefetch_to_l2((lane == 0 ? layer.a : layer.b)[row] + head);
}

// The inputs of kRound rows are prepared together, and then each warp runs through them by itself.
template <int kKeyDim, int kValueDim, DType kDType, int kRound>
__global__ void __launch_bounds__(2 * kValueDim, 2) recurrence_kernel(const RecurrenceParams p) {
  constexpr bool kNarrow = kDType != DType::kF32;
  constexpr bool kF16 = kDType == DType::kF16;
  using State = HeadState<kKeyDim, kValueDim, kNarrow>;
  constexpr int kPieceParts = kKeyDim / 8 / State::kPieces;
  constexpr int kWarps = State::kThreads / kWarpSize;
  using Entry = Update<kKeyDim, kValueDim>;
  constexpr int kEntryPieces = sizeof(Entry) / sizeof(uint4);
  // A period at a time, or this block would not fit between two of a narrow product's. Once it has
  // been applied, its memory holds the rows' inputs.
  __shared__ Entry log[kLogPeriod];
  __shared__ __align__(16) float warp_squares[kRound][kWarps];
  auto* const tokens = reinterpret_cast<Token<kKeyDim, kValueDim>*>(log);
  static_assert(kRound * sizeof(*tokens) <= sizeof(log));
  static_assert(kRound == 1 || kRound >= kConvTaps - 1);

  allow_next();
  const Layer& layer = p.layer;
  const int head = blockIdx.x;
  const int warp = uniform_warp();
  const int lane = threadIdx.x % kWarpSize;
  const int column = 16 * warp + lane / 4;  // With column + 8.
  const bool second = lane % 2 == 1;        // Which of the two this thread writes out.
  const bool writes = lane % 4 < 2;
  const int own_column = column + (second ? 8 : 0);
  const int out_column = head * kValueDim + own_column;
  const SeqInfo seq = layer.seqs[blockIdx.y];
  if (seq.slot == kPaddingSlot) {
    wait_for_previous();
    if (writes) layer.out[seq.first_row][out_column] = 0;
    return;
  }

  State& state = *reinterpret_cast<State*>(layer.slots.unit(layer.matrices, seq.slot, head));
  Entry* const stored_log = state.log;
  const Rows window = layer.window(seq.slot);
  const int end = seq.start + seq.rows;
  const int log_start = covered(seq.start - seq.recalled);
  const int stored_end = covered(end - seq.drafts);
  typename State::Piece stored[State::kPieces];
#pragma unroll
  for (int n = 0; n < State::kPieces; ++n) stored[n] = __ldcs(state.own(n));
  Columns<kKeyDim> columns;
  const auto elements = [&](int n) {
    return reinterpret_cast<float*>(columns.s + n * kPieceParts);
  };
  // Both take `count` entries, from that of position `first` on.
  const auto fetch_log = [&](int first, int count) {
    const auto* from = reinterpret_cast<const uint4*>(stored_log + (first - log_start));
#pragma unroll 1
    for (int i = threadIdx.x; i < count * kEntryPieces; i += State::kThreads) {
      copy_async(shared_address(log) + i * sizeof(uint4), from + i);
    }
    commit_copies();
  };
  // No other kernel of the pass touches this state, so it may be written before the wait.
  const auto apply_log = [&](int first, int count) {
    wait_copies<0>();
    __syncthreads();
    if (stored_end > log_start && first >= stored_end) {
      auto* to = reinterpret_cast<uint4*>(stored_log + (first - stored_end));
#pragma unroll 1
      for (int i = threadIdx.x; i < count * kEntryPieces; i += State::kThreads) {
        to[i] = reinterpret_cast<const uint4*>(log)[i];
      }
    }
#pragma unroll
    for (int n = 0; n < State::kPieces; ++n) State::unpack(stored[n], kF16, elements(n));
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      columns.apply(log[i].decay, log[i].k, {log[i].u[column], log[i].u[column + 8]});
    }
  };
  // Only accepted drafts leave whole periods in the log.
#pragma unroll 1
  for (int first = log_start; first < covered(seq.start); first += kLogPeriod) {
    fetch_log(first, kLogPeriod);
    apply_log(first, kLogPeriod);
#pragma unroll
    for (int n = 0; n < State::kPieces; ++n) {
      stored[n] = State::pack(elements(n), kF16);
      if (first + kLogPeriod == stored_end) __stcs(state.own(n), stored[n]);
    }
    __syncthreads();
  }
  fetch_log(covered(seq.start), seq.start - covered(seq.start));

  const int key_head = head / layer.heads_per_key;
  const bool convolves = warp < kGates && 4 * lane < (warp == kValue ? kValueDim : kKeyDim);
  const bool saves_input =
      layer.window_has_room(seq) && (warp == kValue || head % layer.heads_per_key == 0);
  const int channel = 4 * lane + (warp == kQuery ? layer.q_channel(key_head)
                                  : warp == kKey ? layer.k_channel(key_head)
                                                 : layer.v_channel(head));
  // The first blocks have time to spare before the wait, and the others while the conv runs.
  const bool prefetches = threadIdx.x == State::kThreads - 1;
  const bool among_first = blockIdx.y * gridDim.x + blockIdx.x < p.prefetch_distance;
  if (prefetches && among_first) prefetch_later_state<State>(p);
  if (convolves) {
    prefetch_conv_inputs(layer, seq, window, channel);
  } else if (warp == kGates) {
    prefetch_gates<kValueDim>(layer, seq.first_row, head);
  }
  apply_log(covered(seq.start), seq.start - covered(seq.start));
  // With several rows, it starts anew in each round, to spare its registers in between.
  Conv lone_conv;
  if (kRound == 1 && convolves) lone_conv.start(layer, seq, window, channel, seq.start);
  const float norm_weight = layer.norm.weight[own_column];
  const Gate gate(layer, head);
  __syncthreads();
  wait_for_previous();
  if (prefetches && !among_first) prefetch_later_state<State>(p);

  // Called once S covers the positions before `next`.
  const auto pass_boundary = [&](int next) {
    if (next == stored_end) {
#pragma unroll
      for (int n = 0; n < State::kPieces; ++n) __stcs(state.own(n), State::pack(elements(n), kF16));
    }
    if (kNarrow && kRound > 1 && next % kLogPeriod == 0) {
#pragma unroll
      for (float4& part : columns.s) {
        round_state(part.x, part.y, kF16);
        round_state(part.z, part.w, kF16);
      }
    }
  };
#pragma unroll 1
  for (int first = seq.start; first < end; first += kRound) {
    const int count = kRound == 1 ? 1 : min(kRound, end - first);
    const auto row_of = [&](int i) {
      return seq.first_row + first - seq.start + min(i, count - 1);
    };
    if (warp < kGates) {
      uint2 inputs[kRound] = {};
#pragma unroll
      for (int i = 0; i < kRound; ++i) {
        if (convolves) inputs[i] = *reinterpret_cast<const uint2*>(layer.qkv[row_of(i)] + channel);
      }
      Conv conv = lone_conv;
      if (kRound > 1 && convolves) conv.start(layer, seq, window, channel, first);
#pragma unroll
      for (int i = 0; i < kRound; ++i) {
        float y[4];
        conv.next(inputs[i], y);
        if (warp != kValue) {
          store_normalized<kKeyDim>(y, warp == kQuery ? rsqrtf(kKeyDim) : 1.0F,
                                    tokens[i].unit[warp]);
        } else if (convolves) {
          reinterpret_cast<float4*>(tokens[i].v)[lane] = {y[0], y[1], y[2], y[3]};
        }
        if (convolves && saves_input && i < count) {
          *reinterpret_cast<uint2*>(window[layer.window_entry(first + i)] + channel) = inputs[i];
        }
      }
    } else if (warp == kGates) {
      const int row = row_of(lane % kRound);
      const uint16_t a = layer.a[row][head];
      const uint16_t b = layer.b[row][head];
      const int first_z = min(4 * lane, kValueDim - 4);
      uint2 z[kRound];
#pragma unroll
      for (int i = 0; i < kRound; ++i) {
        z[i] = *reinterpret_cast<const uint2*>(layer.z[row_of(i)] + head * kValueDim + first_z);
      }
      if (lane < kRound) {
        tokens[lane].beta = Gate::beta(b);
        tokens[lane].decay = expf(gate.log_decay(a));
      }
#pragma unroll
      for (int i = 0; i < kRound; ++i) {
        if (4 * lane < kValueDim) reinterpret_cast<uint2*>(tokens[i].z)[lane] = z[i];
      }
    }
    __syncthreads();

    float outputs[kRound] = {};
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const int position = first + i;
      const auto& token = tokens[i];
      // The new Sᵀq is decay·Sᵀq + (k·q)·u, so the output does not need the update.
      const auto products = columns.products(token.unit[kKey], token.unit[kQuery]);
      const float decay = token.decay;
      const float2 u = {token.beta * fmaf(-decay, products.k.x, token.v[column]),
                        token.beta * fmaf(-decay, products.k.y, token.v[column + 8])};
      const float own_u = second ? u.y : u.x;
      const float o = fmaf(products.k_q, own_u, decay * (second ? products.q.y : products.q.x));
#pragma unroll
      for (int j = 0; j < kRound; ++j) outputs[j] = j == i ? o : outputs[j];

      if (position >= stored_end) {
        auto& entry = stored_log[position - stored_end];
        if (threadIdx.x < kKeyDim) entry.k[threadIdx.x] = token.unit[kKey][threadIdx.x];
        if (writes) entry.u[own_column] = own_u;
        if (threadIdx.x == 0) entry.decay = decay;
      }
      if (position < stored_end || position + 1 < end) columns.apply(decay, token.unit[kKey], u);
      if (kRound > 1) pass_boundary(position + 1);
    }
    uint16_t z[kRound];
#pragma unroll
    for (int i = 0; i < kRound; ++i) {
      z[i] = tokens[i].z[own_column];
      const float squares = lane_sum(writes ? outputs[i] * outputs[i] : 0.0F);
      if (lane == 0) warp_squares[i][warp] = squares;
    }
    __syncthreads();

#pragma unroll
    for (int i = 0; i < kRound; ++i) {
      float total = 0;
#pragma unroll
      for (const float squares : warp_squares[i]) total += squares;
      const float scale = quick_rsqrt(fmaf(total, 1.0F / kValueDim, layer.norm.epsilon));
      if (writes && i < count) {
        layer.out[row_of(i)][out_column] =
            to_bf16(outputs[i] * scale * norm_weight * quick_silu(bf16_low(z[i])));
      }
    }
    if (kRound > 1) continue;
    pass_boundary(end);
    return;
  }
}

template <int kKeyDim, int kValueDim, int kRound>
auto kernel_for(DType dtype) {
  return dtype == DType::kF32   ? recurrence_kernel<kKeyDim, kValueDim, DType::kF32, kRound>
         : dtype == DType::kF16 ? recurrence_kernel<kKeyDim, kValueDim, DType::kF16, kRound>
                                : recurrence_kernel<kKeyDim, kValueDim, DType::kBF16, kRound>;
}

}  // namespace

void run_recurrence(Queue& queue, const Layer& layer, const StepShape& step) {
  const int seqs = step.generating_seqs;
  const RecurrenceParams params{layer, seqs, queue.hopper() ? 2 * queue.sm_count() : 0};
  with_dims(layer.shape, [&](auto key_dim, auto value_dim) {
    const DType dtype = layer.shape.state_dtype;
    queue.launch(step.generating_rows > seqs ? kernel_for<key_dim, value_dim, 4>(dtype)
                                             : kernel_for<key_dim, value_dim, 1>(dtype),
                 {.grid = dim3(layer.shape.value_heads, seqs), .threads = 2 * value_dim}, params);
  });
}

}  // namespace plait::cuda::delta
