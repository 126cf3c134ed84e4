// Attention for generating rows: norm, rotation, store, softmax and gate (ops/attention.h).
// Work      One block for each multiprocessor walks its share of the pages (segments.cuh). Its
//           eight warps split a page by token for the scores, and by dimension for the outputs, so
//           that they exchange probabilities and never accumulators. Heads are mma rows 0 to 7.
// Order     Pages ascend within a segment, and segments are folded in order.
// Roofline  Memory bound: each key and value is read once. A block keeps a page in flight, and asks
//           for its first before the previous kernel ends; a short row needs no other.
// Measure   op_bench attention
#include <algorithm>

#include "backends/cuda/attention/share.cuh"

namespace plait::cuda::attn {
namespace {

constexpr int kThreads = kLaunchRows;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kWarpTokens = kPageTokens / kWarps;
static_assert(kWarps == kUnitHeads && kWarpTokens == 8);

template <int kDim>
struct alignas(128) Shared {
  std::byte keys[Tile<kDim>::kBytes];
  std::byte values[Tile<kDim>::kBytes];
  std::byte queries[Tile<kDim>::kGroupBytes];
  float4 maxima[kUnitHeads][kWarps / 4];
  uint4 probabilities[kWarps / 4][kWarpSize];  // A BF16 pair from each warp, for each lane.
  RowList list;
};

// Fetches the tokens before `own`, the row's own, which the block makes itself. Zeroes those after.
template <int kDim>
__device__ void start_tile(std::byte* to, const std::byte* from, int own) {
  constexpr int kRounds = Tile<kDim>::kBytes / kPieceBytes / kThreads;
  const uint32_t address = shared_address(to) + threadIdx.x * kPieceBytes;
  from += threadIdx.x * kPieceBytes;
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int token = Tile<kDim>::row_of(threadIdx.x) + Tile<kDim>::row_of(i * kThreads);
    const int offset = i * kThreads * kPieceBytes;
    if (token != own) copy_async(address + offset, from + offset, token < own);
  }
}

template <int kDim>
class Walker {
 public:
  __device__ Walker(const GeneratingParams& p, Shared<kDim>& shared) : p_(p), shared_(shared) {}

  __device__ void run() {
    const Share share(p_, shared_.list);
    Cursor here = share.first();
    if (!share.holds(here)) {
      wait_for_previous();  // Keeps its place: see StripLayout::launch.
      return;
    }
    std::byte* page = page_of(here);
    if (p_.op.replays()) wait_for_previous();
    start_tile<kDim>(shared_.keys, page, own_token(here));
    commit_copies();
    start_tile<kDim>(shared_.values, page + Tile<kDim>::kBytes, own_token(here));
    commit_copies();

    const int first_share = share.share_with_start_of(here);
    Result segment = Result::empty();
    Result total = Result::empty();
    for (bool enters_unit = true;;) {
      const Cursor next = share.after(here);
      const bool more = share.holds(next);
      std::byte* next_page = more ? page_of(next) : nullptr;
      const bool folds = share.holds_start_of(here);
      if (enters_unit || here.ends_unit()) read_row(here, page, enters_unit, folds);

      wait_copies<1>();
      __syncthreads();
      const float2 scores = score(own_token(here));
      __syncthreads();
      if (more) start_tile<kDim>(shared_.keys, next_page, own_token(next));
      commit_copies();

      if (here.page_in_segment == 0) segment = Result::empty();
      publish_probabilities(scores, segment);
      wait_copies<1>();
      __syncthreads();
      accumulate(segment);
      if (more) {
        __syncthreads();
        start_tile<kDim>(shared_.values, next_page + Tile<kDim>::kBytes, own_token(next));
        commit_copies();
      }

      if (here.ends_segment()) {
        if (!folds || here.segment == 0) {
          total = segment;
        } else {
          total.fold(segment);
        }
        if (folds && here.ends_unit()) {
          write_output(here, total);
        } else if (!folds || !more) {
          write_partial(folds ? blockIdx.x : first_share, here.segment, total);
        }
      }
      if (!more) return;
      enters_unit = here.ends_unit();
      here = next;
      page = next_page;
    }
  }

 private:
  using Lane = HeadLane<kDim>;
  static constexpr int kWarpPieces = Tile<kDim>::kPieces / kWarps;
  using Result = Partial<kWarpPieces>;

  __device__ static int warp() { return threadIdx.x / kWarpSize; }
  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  // What a lane holds of an mma's result: two columns of one head.
  __device__ static int head_index() { return lane() / 4; }
  // A lane's outputs are adjacent, from this one on.
  __device__ static int first_output() { return value_dim(warp() * kWarpPieces, lane() % 4); }

  __device__ std::byte* page_of(const Cursor& at) const {
    return Tile<kDim>::keys(p_.op, shared_.list.slots[at.row], at.page, p_.kv_head(at.unit));
  }

  // Past the page's end in all but the unit's last page.
  __device__ int own_token(const Cursor& at) const {
    return shared_.list.positions[at.row] - at.page * kPageTokens;
  }

  // Reads what this page needs of q, k and v, with all loads in flight together. Each warp prepares
  // one query head; in a unit's last page, one also makes the row's key and another its value.
  __device__ void read_row(const Cursor& at, std::byte* page, bool enters_unit, bool folds) {
    const Params& op = p_.op;
    const int row = p_.first_row + at.row;
    const int kv_offset = p_.kv_head(at.unit) * kDim;
    const int head = p_.head(at.unit, warp());
    const int gate_head = p_.head(at.unit, head_index());
    const bool makes_key = at.ends_unit() && warp() == 0;
    const bool makes_value = at.ends_unit() && warp() == 1;
    const bool leads = lane() < Lane::kLanes;
    const int token = own_token(at);
    const Lane head_lane(op.rope, lane());
    const auto q_weights = head_lane.weights(op.q_norm);
    const auto k_weights = head_lane.weights(makes_key ? op.k_norm : Norm{});
    const auto rotation = head_lane.rotation(shared_.list.positions[at.row]);
    const uint16_t* query_source = query_head<kDim>(op, row, head);
    const uint16_t* own_source = (makes_key ? op.k[row] : op.v[row]) + kv_offset;
    const uint16_t* gate_source = query_head<kDim>(op, row, gate_head) + kDim + first_output();
    const bool stores = !op.replays() && at.unit % p_.units_per_kv_head == 0;

    wait_for_previous();
    uint4 query = {};
    uint4 own = {};
    if (enters_unit && head >= 0) query = head_lane.load(query_source);
    if (makes_key) own = head_lane.load(own_source);
    if (makes_value && leads) own = gather_value_piece(own_source, lane());
    if (op.gated && folds && at.ends_unit() && gate_head >= 0) {
#pragma unroll
      for (int i = 0; i < kWarpPieces; ++i) {
        gates_[i] = reinterpret_cast<const uint32_t*>(gate_source)[i];
      }
    }

    if (makes_key) {
      query = Lane::prepare(query, q_weights, rotation);
      own = Lane::prepare(own, k_weights, rotation);
      if (leads) head_lane.store(shared_.keys, token, own);
      if (leads && stores) head_lane.store(page, token, own);
    } else {
      query = Lane::prepare(query, q_weights, rotation);
    }
    if (enters_unit && leads) head_lane.store(shared_.queries, warp(), query);
    if (makes_value && leads) {
      store_value_piece<kDim>(shared_.values, token, lane(), own);
      if (stores) store_value_piece<kDim>(page + Tile<kDim>::kBytes, token, lane(), own);
    }
  }

  // This lane's two scores. Publishes the warp's greatest for each head.
  __device__ float2 score(int own) {
    constexpr int kChains = 4;  // Independent sums hide the latency of an mma.
    float sums[kChains][4] = {};
    const uint32_t keys = shared_address(shared_.keys) + warp() * Tile<kDim>::kGroupBytes;
#pragma unroll
    for (int i = 0; i < kDim / 32; ++i) {
      const int offset = Tile<kDim>::offset(lane() % 8, 4 * i + lane() / 8);
      uint32_t q[4];
      uint32_t k[4];
      load_matrices(q, shared_address(shared_.queries) + offset);
      load_matrices(k, keys + offset);
      mma_bf16(sums[2 * i % kChains], {q[0], 0, q[1], 0}, k[0], k[1]);
      mma_bf16(sums[(2 * i + 1) % kChains], {q[2], 0, q[3], 0}, k[2], k[3]);
    }
    const auto masked = [&](int i) {
      const float sum = (sums[0][i] + sums[1][i]) + (sums[2][i] + sums[3][i]);
      const int token = warp() * kWarpTokens + lane() % 4 * 2 + i;
      return token <= own ? sum * p_.op.scale_log2 : minus_infinity();
    };
    const float2 scores = {masked(0), masked(1)};
    const float greatest = lane_max<4>(fmaxf(scores.x, scores.y));
    if (lane() % 4 == 0) reinterpret_cast<float*>(shared_.maxima[head_index()])[warp()] = greatest;
    return scores;
  }

  __device__ void publish_probabilities(float2 scores, Result& segment) {
    float greatest = segment.max;
#pragma unroll
    for (int i = 0; i < kWarps / 4; ++i) {
      const float4 m = shared_.maxima[head_index()][i];
      greatest = fmaxf(greatest, fmaxf(fmaxf(m.x, m.y), fmaxf(m.z, m.w)));
    }
    reinterpret_cast<uint32_t*>(&shared_.probabilities[warp() / 4][lane()])[warp() % 4] =
        pack_bf16(exp2_fast(scores.x - greatest), exp2_fast(scores.y - greatest));
    const float shrink = exp2_fast(segment.max - greatest);
    segment.max = greatest;
    segment.sum *= shrink;
#pragma unroll
    for (int i = 0; i < kWarpPieces; ++i) {
      segment.out[i].x *= shrink;
      segment.out[i].y *= shrink;
    }
  }

  __device__ void accumulate(Result& segment) const {
    // A column of ones sums the probabilities as they were rounded.
    constexpr uint32_t kOnes = 0x3f803f80;
    float sum[4] = {segment.sum};
    float outs[kWarpPieces][4];
#pragma unroll
    for (int i = 0; i < kWarpPieces; ++i) {
      outs[i][0] = segment.out[i].x;
      outs[i][1] = segment.out[i].y;
      outs[i][2] = outs[i][3] = 0;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 pairs = shared_.probabilities[half][lane()];
      const uint32_t early[4] = {pairs.x, 0, pairs.y, 0};
      const uint32_t late[4] = {pairs.z, 0, pairs.w, 0};
#pragma unroll
      for (int i = 0; i < kWarpPieces; ++i) {
        uint32_t v[4];
        load_matrices_transposed(
            v, shared_address(shared_.values) +
                   Tile<kDim>::offset(half * kWarpSize + lane(), warp() * kWarpPieces + i));
        mma_bf16(outs[i], early, v[0], v[1]);
        mma_bf16(outs[i], late, v[2], v[3]);
      }
      mma_bf16(sum, early, kOnes, kOnes);
      mma_bf16(sum, late, kOnes, kOnes);
    }
    segment.sum = sum[0];
#pragma unroll
    for (int i = 0; i < kWarpPieces; ++i) segment.out[i] = {outs[i][0], outs[i][1]};
  }

  __device__ void write_output(const Cursor& at, const Result& result) const {
    const int head = p_.head(at.unit, head_index());
    if (head < 0) return;
    uint16_t* out = p_.op.out[p_.first_row + at.row] + head * kDim + first_output();
#pragma unroll
    for (int i = 0; i < kWarpPieces; ++i) {
      store_pair(out + 2 * i, result.finish(i, p_.op.gated, gates_[i]));
    }
  }

  __device__ void write_partial(int share, int segment, const Result& result) const {
    const int index = p_.partial(share, segment, head_index());
    if (warp() == 0 && lane() % 4 == 0) p_.partial_stats[index] = {result.max, result.sum};
    float2* outs = p_.partial_outs + index * (kDim / 2) + warp() * kWarpPieces * 4 + lane() % 4;
#pragma unroll
    for (int i = 0; i < kWarpPieces; ++i) outs[4 * i] = result.out[i];
  }

  const GeneratingParams& p_;
  Shared<kDim>& shared_;
  uint32_t gates_[kWarpPieces] = {};
};

template <int kDim>
__global__ void __launch_bounds__(kThreads, 2)
    generating_kernel(const __grid_constant__ GeneratingParams p) {
  extern __shared__ __align__(128) std::byte generating_memory[];
  allow_next();
  Walker<kDim>(p, *reinterpret_cast<Shared<kDim>*>(generating_memory)).run();
}

}  // namespace

void attend_generating(Queue& queue, const Params& params) {
  const int dim = params.head_dim;
  // Small heads need more blocks to keep as many bytes in flight.
  const int shares = queue.sm_count() * (dim == 256 ? 1 : 2);
  const size_t partials = static_cast<size_t>(shares) * kMaxSegments * kUnitHeads;
  auto scratch = queue.scratch().scope();
  GeneratingParams p{.op = params,
                     .units_per_kv_head = ceil_div(params.group, kUnitHeads),
                     .shares = shares,
                     .partial_stats = scratch.take_array<float2>(partials),
                     .partial_outs = scratch.take_array<float2>(partials * dim / 2)};
  const auto kernel =
      for_head_dim(dim, generating_kernel<64>, generating_kernel<128>, generating_kernel<256>);
  const size_t shared_bytes =
      for_head_dim(dim, sizeof(Shared<64>), sizeof(Shared<128>), sizeof(Shared<256>));
  for (; p.first_row < params.step.generating_rows; p.first_row += kLaunchRows) {
    p.rows = std::min(kLaunchRows, params.step.generating_rows - p.first_row);
    queue.launch(kernel, {.grid = dim3(shares), .threads = kThreads, .shared_bytes = shared_bytes},
                 p);
    merge_segments(queue, p);
  }
}

}  // namespace plait::cuda::attn
