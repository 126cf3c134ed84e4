// Attention for generating rows: norm, rotation, store, softmax and gate (ops/attention.h).
// Work      One or two blocks for each multiprocessor walk their shares of the pages
//           (segments.cuh). A block's eight warps split a page by token for the scores, and by
//           dimension for the outputs, so that they exchange probabilities and never accumulators.
//           Heads are mma rows 0 to 7.
// Order     Pages ascend within a segment, and segments are folded in order.
// Roofline  Memory bound: each key and value is read once. A block keeps a page in flight, or two
//           of FP8, which is widened in registers. It asks for the first before the previous kernel
//           ends; a short row needs no other.
// Measure   op_bench attention
#include <algorithm>

#include "backends/cuda/attention/fp8.cuh"
#include "backends/cuda/attention/share.cuh"
#include "backends/cuda/ptx/hopper.cuh"

namespace plait::cuda::attn {
namespace {

constexpr int kThreads = kLaunchRows;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kWarpTokens = kPageTokens / kWarps;
static_assert(kWarps == kUnitHeads && kWarpTokens == 8);

template <int kDim>
struct alignas(128) Shared {
  std::byte keys[Tile<kDim>::kBytes];  // Or two FP8 tiles.
  std::byte values[Tile<kDim>::kBytes];
  std::byte queries[CacheFormat<kDim, true>::kQueryBytes];
  float4 maxima[kUnitHeads][kWarps / 4];
  uint4 probabilities[kWarps / 4][kWarpSize];  // A BF16 pair from each warp, for each lane.
  RowList list;
  uint64_t arrived[2][2];  // Barriers of bulk copies: keys then values, by stage.
};
static_assert(sizeof(Shared<256>) <= kPortableSharedBytes);

// Fetches the tokens up to `last`, but for that one if the block makes it. Zeroes those after.
template <typename Layout>
__device__ void copy_tile(std::byte* to, const std::byte* from, int last, bool makes_last) {
  const int own = makes_last ? last : -1;
  constexpr int kRounds = Layout::kBytes / kPieceBytes / kThreads;
  const uint32_t address = shared_address(to) + threadIdx.x * kPieceBytes;
  from += threadIdx.x * kPieceBytes;
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int token = Layout::row_of(threadIdx.x) + Layout::row_of(i * kThreads);
    const int offset = i * kThreads * kPieceBytes;
    if (token != own) copy_async(address + offset, from + offset, token <= last);
  }
}

template <int kDim, bool kFp8>
class Walker {
 public:
  __device__ Walker(const GeneratingParams& p, Shared<kDim>& shared) : p_(p), shared_(shared) {}

  __device__ void run() {
    init_barriers();
    const Share share(p_, shared_.list);
    Cursor here = share.first();
    if (!share.holds(here)) {
      wait_for_previous();  // Keeps its place: see StripLayout::launch.
      return;
    }
    std::byte* page = look_up(here, true);
    const std::byte* next_page = nullptr;
    // The last page that has been asked for, while the share `fetches` it.
    Cursor ahead = here;
    bool fetches = true;
    if constexpr (kStages == 2) {
      ahead = share.after(here);
      fetches = share.holds(ahead);
      if (fetches) next_page = look_up(ahead);
    }
    if (p_.op.stores_first()) wait_for_previous();
    start_tile(kKeys, page, here);
    start_tile(kValues, page, here);
    if constexpr (kStages == 2) {
      turn_ = 1;
      start_tile(kKeys, next_page, ahead, fetches);
      start_tile(kValues, next_page, ahead, fetches);
      turn_ = 0;
    }

    const int first_share = share.share_with_start_of(here);
    Result segment = Result::empty();
    Result total = Result::empty();
    for (bool enters_unit = true;;) {
      const Cursor next = kStages == 1 ? share.after(here) : ahead;
      const bool more = kStages == 1 ? share.holds(next) : fetches;
      std::byte* page_ahead = kStages == 1 && more ? look_up(next) : nullptr;
      const bool folds = share.holds_start_of(here);
      if (enters_unit || here.ends_unit())
        read_row(here, kStages == 1 ? page : page_of(here), enters_unit, folds);
      ahead = kStages == 2 && more ? share.after(next) : next;
      fetches = more && share.holds(ahead);
      if (kStages == 2 && fetches) page_ahead = look_up(ahead);

      wait_for_tile(kKeys, fetches && here.ends_unit());
      const float2 scores = score(first_token(here), last_token(here));
      __syncthreads();
      start_tile(kKeys, page_ahead, ahead, fetches);

      if (here.page_in_segment == 0) segment = Result::empty();
      publish_probabilities(scores, segment);
      wait_for_tile(kValues, fetches && here.ends_unit());
      accumulate(segment);
      if (more) {
        __syncthreads();
        start_tile(kValues, page_ahead, ahead, fetches);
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
      page = page_ahead;
      ++turn_;
    }
  }

 private:
  enum Part { kKeys, kValues };
  using Lane = HeadLane<kDim>;
  using Format = CacheFormat<kDim, kFp8>;
  using Layout = typename Format::Layout;
  static constexpr int kStages = Tile<kDim>::kBytes / Layout::kBytes;
  static constexpr int kWarpPieces = Tile<kDim>::kPieces / kWarps;
  using Result = Partial<kWarpPieces>;

  // What a lane holds of an mma's result: two columns of one head.
  __device__ static int head_index() { return lane_id() / 4; }
  // A lane's outputs are adjacent, from this one on.
  __device__ static int first_output() { return value_dim(warp_id() * kWarpPieces, lane_id() % 4); }

  __device__ std::byte* page_of(const Cursor& at) const {
    return Layout::keys(p_.op, shared_.list.slots[at.row], page_index(at), p_.kv_head(at.unit));
  }

  // page_of, for pages in their order. Any load returns after the copies that were started before
  // it, and waiting for that would leave one page in flight. So the lanes look up a page each, at
  // once.
  __device__ std::byte* look_up(const Cursor& at, bool first = false) {
    const SlotTables& slots = p_.op.slots;
    if (first || at.page % kWarpSize == 0) {
      const int page = min(at.page - at.page % kWarpSize + lane_id(), at.segments.pages - 1);
      const int64_t table = int64_t{shared_.list.slots[at.row]} * slots.max_pages;
      blocks_ = slots.pages[table + first_page(at) + page];
      kv_head_ = p_.kv_head(at.unit);
    }
    return slots.arena + __shfl_sync(kAllLanes, blocks_, at.page) * slots.block_bytes +
           p_.op.cache.offset_bytes + kv_head_ * 2 * Layout::kBytes;
  }

  // An FP8 cache has no masks.
  __device__ int first_page(const Cursor& at) const {
    return kFp8 ? 0 : shared_.list.sights[at.row].first_page();
  }
  __device__ int page_index(const Cursor& at) const { return first_page(at) + at.page; }
  // Of those that the row sees, counted from this page's start. They may lie outside it.
  __device__ int first_token(const Cursor& at) const {
    return kFp8 ? 0 : shared_.list.sights[at.row].first - page_index(at) * kPageTokens;
  }
  __device__ int last_token(const Cursor& at) const {
    return shared_.list.sights[at.row].last - page_index(at) * kPageTokens;
  }

  __device__ int stage() const { return turn_ % kStages; }
  __device__ std::byte* keys() const { return shared_.keys + stage() * Layout::kBytes; }
  __device__ std::byte* values() const { return shared_.values + stage() * Layout::kBytes; }

  // With FP8 the warps are short of cycles, so one thread fetches whole pages.
  __device__ bool copies_in_bulk() const { return PLAIT_HOPPER && kFp8 && p_.hopper; }
  __device__ uint32_t barrier(Part part) const {
    return shared_address(&shared_.arrived[part][stage()]);
  }

  __device__ void init_barriers() const {
#if PLAIT_HOPPER
    if (!copies_in_bulk() || threadIdx.x >= 4) return;
    barrier_init(shared_address(&shared_.arrived[threadIdx.x / 2][threadIdx.x % 2]), 1);
    fence_async_proxy();
#endif
  }

  // It makes a group of copies and a barrier's phase in any case, so that waits can count them.
  __device__ void start_tile(Part part, const std::byte* page, const Cursor& at,
                             bool wanted = true) const {
    std::byte* to = part == kKeys ? keys() : values();
    const std::byte* from = page + part * Layout::kBytes;
    const bool bulk = copies_in_bulk() && wanted && !at.ends_unit();
#if PLAIT_HOPPER
    if (copies_in_bulk() && threadIdx.x == 0) {
      barrier_expect(barrier(part), bulk ? Layout::kBytes : 0);
      if (bulk) bulk_load(shared_address(to), from, Layout::kBytes, barrier(part));
    }
#endif
    if (wanted && !bulk) copy_tile<Layout>(to, from, last_token(at), !p_.op.stores_first());
    commit_copies();
  }

  // It `fences` a tile that threads have written, if a bulk copy may be the next to.
  __device__ void wait_for_tile([[maybe_unused]] Part part, [[maybe_unused]] bool fences) const {
    wait_copies<2 * kStages - 1>();
#if PLAIT_HOPPER
    if (copies_in_bulk()) barrier_wait(barrier(part), turn_ / kStages % 2);
    if (copies_in_bulk() && fences) fence_async_proxy();
#endif
    __syncthreads();
  }

  // Reads what this page needs of q, k and v, with all loads in flight together. Each warp prepares
  // one query head; in a unit's last page, one may make the row's key and another its value.
  __device__ void read_row(const Cursor& at, std::byte* page, bool enters_unit, bool folds) {
    const Params& op = p_.op;
    const int row = p_.first_row + at.row;
    const int kv_offset = p_.kv_head(at.unit) * kDim;
    const int head = p_.head(at.unit, warp_id());
    const int gate_head = p_.head(at.unit, head_index());
    const bool makes = at.ends_unit() && !op.stores_first();
    const bool makes_key = makes && warp_id() == 0;
    const bool makes_value = makes && warp_id() == 1;
    const bool leads = lane_id() < Lane::kLanes;
    const int token = last_token(at);
    const Lane head_lane(op.rope, lane_id());
    const auto q_weights = head_lane.weights(op.q_norm);
    const auto k_weights = head_lane.weights(makes_key ? op.k_norm : Norm{});
    const auto rotation = head_lane.rotation(shared_.list.positions[at.row]);
    const uint16_t* query_source = query_head<kDim>(op, row, head);
    const uint16_t* own_source = (makes_key ? op.k[row] : op.v[row]) + kv_offset;
    const uint16_t* gate_source = query_head<kDim>(op, row, gate_head) + kDim + first_output();
    const bool stores = at.unit % p_.units_per_kv_head == 0;
    if constexpr (kFp8) {
      key_scale_ = op.key_scale(p_.kv_head(at.unit));
      value_scale_ = op.value_scale(p_.kv_head(at.unit));
    }

    wait_for_previous();
    uint4 query = {};
    uint4 own = {};
    if (enters_unit && head >= 0) query = head_lane.load(query_source);
    if (makes_key) own = head_lane.load(own_source);
    if (makes_value && leads) own = Format::gather_value(own_source, lane_id());
    if (op.gated && folds && at.ends_unit() && gate_head >= 0) {
#pragma unroll
      for (int i = 0; i < kWarpPieces; ++i) {
        gates_[i] = reinterpret_cast<const uint32_t*>(gate_source)[i];
      }
    }

    if (makes_key) {
      query = Lane::prepare(query, q_weights, rotation);
      const auto key = Format::encode(Lane::prepare(own, k_weights, rotation), key_scale_);
      if (leads) Format::store_key(keys(), token, head_lane, key);
      if (leads && stores) Format::store_key(page, token, head_lane, key);
    } else {
      query = Lane::prepare(query, q_weights, rotation);
    }
    if (enters_unit && leads) Format::store_query(shared_.queries, warp_id(), head_lane, query);
    if (makes_value && leads) {
      const auto value = Format::encode(own, value_scale_);
      Format::store_value(values(), token, lane_id(), value);
      if (stores) Format::store_value(page + Layout::kBytes, token, lane_id(), value);
    }
  }

  // This lane's two scores. Publishes the warp's greatest for each head.
  __device__ float2 score(int first, int last) {
    constexpr int kChains = 4;  // Independent sums hide the latency of an mma.
    float sums[kChains][4] = {};
    const uint32_t group = shared_address(keys()) + warp_id() * Layout::kGroupBytes;
    [[maybe_unused]] uint32_t narrow[4];
#pragma unroll
    for (int i = 0; i < kDim / 32; ++i) {
      const int offset = Format::query_offset(lane_id() % 8, 4 * i + lane_id() / 8);
      uint32_t q[4];
      uint32_t k[4];
      load_matrices(q, shared_address(shared_.queries) + offset);
      if constexpr (kFp8) {
        if (i % 2 == 0)
          load_matrices(narrow, group + lane_id() * kPieceBytes + Layout::offset(0, 2 * i));
#pragma unroll
        for (int j = 0; j < 4; ++j) k[j] = widen_short(narrow[i % 2 * 2 + j / 2], j % 2);
        mma_bf16(sums[2 * i % kChains], q, k[0], k[1]);
        mma_bf16(sums[(2 * i + 1) % kChains], q, k[2], k[3]);
      } else {
        load_matrices(k, group + offset);
        mma_bf16(sums[2 * i % kChains], {q[0], 0, q[1], 0}, k[0], k[1]);
        mma_bf16(sums[(2 * i + 1) % kChains], {q[2], 0, q[3], 0}, k[2], k[3]);
      }
    }
    const auto masked = [&](int i) {
      const int odd = kFp8 ? i + 2 : i;  // See store_query.
      const float sum = (sums[0][i] + sums[1][odd]) + (sums[2][i] + sums[3][odd]);
      const int token = warp_id() * kWarpTokens + lane_id() % 4 * 2 + i;
      constexpr float kRest = kFp8 ? 1 << (kShortfall - Format::kQueryGain) : 1;
      return token >= first && token <= last ? sum * kRest * (p_.op.scale_log2 * key_scale_)
                                             : minus_infinity();
    };
    const float2 scores = {masked(0), masked(1)};
    const float greatest = lane_max<4>(fmaxf(scores.x, scores.y));
    if (lane_id() % 4 == 0)
      reinterpret_cast<float*>(shared_.maxima[head_index()])[warp_id()] = greatest;
    return scores;
  }

  __device__ void publish_probabilities(float2 scores, Result& segment) {
    float greatest = segment.max;
#pragma unroll
    for (int i = 0; i < kWarps / 4; ++i) {
      const float4 m = shared_.maxima[head_index()][i];
      greatest = fmaxf(greatest, fmaxf(fmaxf(m.x, m.y), fmaxf(m.z, m.w)));
    }
    // With FP8, probabilities make up the values' shortfall.
    const uint32_t pair = pack_bf16(exp2_fast(scores.x - greatest), exp2_fast(scores.y - greatest));
    reinterpret_cast<uint32_t*>(&shared_.probabilities[warp_id() / 4][lane_id()])[warp_id() % 4] =
        kFp8 ? times_power(pair, kShortfall) : pair;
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
    constexpr uint32_t kOnes = power_of_two(kFp8 ? -kShortfall : 0);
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
      const uint4 pairs = shared_.probabilities[half][lane_id()];
      const uint32_t early[4] = {pairs.x, 0, pairs.y, 0};
      const uint32_t late[4] = {pairs.z, 0, pairs.w, 0};
      [[maybe_unused]] uint32_t narrow[4];
#pragma unroll
      for (int i = 0; i < kWarpPieces; ++i) {
        uint32_t v[4];
        const int piece = warp_id() * kWarpPieces + i;
        const uint32_t address =
            shared_address(values()) +
            Layout::offset(half * kWarpSize + lane_id(), kFp8 ? piece / 2 : piece);
        if constexpr (kFp8) {
          if (i % 2 == 0) load_matrices_transposed(narrow, address);
#pragma unroll
          for (int j = 0; j < 4; ++j)
            v[j] = widen_short(narrow[j], (kWarpPieces == 1 ? piece : i) % 2);
        } else {
          load_matrices_transposed(v, address);
        }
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
      store_pair(out + 2 * i, result.finish(i, value_scale_, p_.op.gated, gates_[i]));
    }
  }

  __device__ void write_partial(int share, int segment, const Result& result) const {
    const int index = p_.partial(share, segment, head_index());
    if (warp_id() == 0 && lane_id() % 4 == 0) p_.partial_stats[index] = {result.max, result.sum};
    float2* outs =
        p_.partial_outs + index * (kDim / 2) + warp_id() * kWarpPieces * 4 + lane_id() % 4;
#pragma unroll
    for (int i = 0; i < kWarpPieces; ++i) outs[4 * i] = result.out[i];
  }

  const GeneratingParams& p_;
  Shared<kDim>& shared_;
  uint32_t gates_[kWarpPieces] = {};
  int blocks_ = 0;  // See look_up.
  int kv_head_ = 0;
  unsigned turn_ = 0;  // Counts pages.
  float key_scale_ = 1;
  float value_scale_ = 1;
};

template <int kDim, bool kFp8>
__global__ void __launch_bounds__(kThreads, 2)
    generating_kernel(const __grid_constant__ GeneratingParams p) {
  extern __shared__ __align__(128) std::byte generating_memory[];
  allow_next();
  Walker<kDim, kFp8>(p, *reinterpret_cast<Shared<kDim>*>(generating_memory)).run();
}

}  // namespace

void attend_generating(Queue& queue, const Params& params) {
  const int dim = params.head_dim;
  // A second block on a multiprocessor fills the first one's pauses. With large heads it does not
  // pay for a lone row, which has few segments, nor with FP8, whose warps are short of cycles.
  const int most_shares = 2 * queue.sm_count();
  const bool few = dim == 256 && (params.fp8 || params.step.generating_rows == 1);
  const int shares = few ? queue.sm_count() : most_shares;
  const size_t partials = static_cast<size_t>(most_shares) * kMaxSegments * kUnitHeads;
  auto scratch = queue.scratch().scope();
  GeneratingParams p{.op = params,
                     .units_per_kv_head = ceil_div(params.group, kUnitHeads),
                     .shares = shares,
                     .hopper = queue.hopper(),
                     .partial_stats = scratch.take_array<float2>(partials),
                     .partial_outs = scratch.take_array<float2>(partials * dim / 2)};
  // Blocks that start early go wherever there is room, and two on one multiprocessor end late. Just
  // over half of its memory keeps them apart, and still admits a narrow product.
  const size_t least_bytes = few && queue.hopper() ? queue.max_shared_bytes() / 2 + 512 : 0;
  for (; p.first_row < params.step.generating_rows; p.first_row += kLaunchRows) {
    p.rows = std::min(kLaunchRows, params.step.generating_rows - p.first_row);
    with_format(params, [&](auto head_dim, auto fp8) {
      queue.launch(generating_kernel<head_dim, fp8>,
                   {.grid = dim3(shares),
                    .threads = kThreads,
                    .shared_bytes = std::max(least_bytes, sizeof(Shared<head_dim>))},
                   p);
    });
    merge_segments(queue, p);
  }
}

}  // namespace plait::cuda::attn
