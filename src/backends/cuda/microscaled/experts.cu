// mx_experts: route, sort the slots by expert, two products, and the sum. The shared expert is each
// row's last slot.
// Order  A slot's place among its expert's varies from run to run, and changes no result.
#include <algorithm>

#include "backends/cuda/kernels.h"
#include "backends/cuda/microscaled/product.h"
#include "backends/cuda/ptx/vectors.cuh"

namespace plait::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kSumThreads = 128;
static_assert(kMostMxExperts <= kThreads && kMostMxSlots <= kWarpSize);

struct RouteParams {
  Tensor logits;
  const float* bias;
  float scale;
  Tensor ids;
  float* weights;  // [rows, top_k]
  mx::Lists lists;
  int tile_rows;
  int tiles;
  ExpertRange held;
  float shared_share;
};

__device__ float score_of(float logit) { return sqrtf(logit > 20 ? logit : log1pf(expf(logit))); }

// By a warp, in which a lane has every 32nd expert. Lane i returns the choice for slot i.
template <int kEach>
__device__ int choose_experts(const uint32_t* all_ranks, int experts, int top_k) {
  uint32_t ranks[kEach];  // 0 for an expert that is absent or taken.
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    ranks[i] = kWarpSize * i + lane_id() < experts ? all_ranks[kWarpSize * i + lane_id()] : 0;
  int own = 0;
#pragma unroll 1
  for (int slot = 0; slot < top_k; ++slot) {
    uint32_t best = 0;
#pragma unroll
    for (const uint32_t rank : ranks) best = max(best, rank);
    best = __reduce_max_sync(kAllLanes, best);
    uint32_t holders = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) holders |= (ranks[i] == best ? 1U : 0U) << i;
    const int chosen = __reduce_min_sync(
        kAllLanes, holders == 0 ? kThreads : kWarpSize * (__ffs(holders) - 1) + lane_id());
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (chosen == kWarpSize * i + lane_id()) ranks[i] = 0;
    }
    if (slot == lane_id()) own = chosen;
  }
  return own;
}

// A lone row's slots need no sorting. By a warp, in which lane i has slot i.
__device__ void list_slots(const RouteParams& p, int id, float weight) {
  const int top_k = p.ids.cols;
  const bool held = lane_id() < top_k && p.held.holds(id);
  const uint32_t holders = __ballot_sync(kAllLanes, held);
  if (held) {
    const int place = 1 + __popc(holders & ((1U << lane_id()) - 1));
    p.lists.tiles[place] = {id - p.held.first, place, 1};
    p.lists.slots[place] = lane_id();
    p.lists.weights[place] = weight;
  }
  if (const int unused = 1 + __popc(holders) + lane_id(); unused < p.tiles)
    p.lists.tiles[unused] = {};
  if (lane_id() == 0) p.lists.slots[0] = top_k, p.lists.weights[0] = p.shared_share;
}

// A block for each row, and a thread for each expert.
template <int kEach>
__global__ void __launch_bounds__(kEach* kWarpSize)
    mx_route_kernel(const __grid_constant__ RouteParams p) {
  __shared__ float scores[kEach * kWarpSize];
  __shared__ uint32_t ranks[kEach * kWarpSize];
  const int row = blockIdx.x;
  const int top_k = p.ids.cols;
  const int expert = min(static_cast<int>(threadIdx.x), p.logits.cols - 1);
  allow_next();
  const float bias = p.bias[expert];
  wait_for_previous();
  scores[threadIdx.x] = score_of(*element_of<float>(p.logits, row, expert));
  ranks[threadIdx.x] = rank_of(scores[threadIdx.x] + bias);
  __syncthreads();
  if (warp_id() > 0) return;
  const int id = choose_experts<kEach>(ranks, p.logits.cols, top_k);
  const float score = lane_id() < top_k ? scores[id] : 0;
  const float total = lane_sum(score);
  const float weight = p.scale * (top_k > 1 ? score / (total + 1e-20F) : score);
  if (lane_id() < top_k) {
    *element_of<int32_t>(p.ids, row, lane_id()) = id;
    p.weights[row * top_k + lane_id()] = weight;
  }
  if (p.ids.rows == 1) list_slots(p, id, weight);
}

// One block, in which thread e keeps the books of the bank's expert e.
__global__ void __launch_bounds__(kThreads) mx_sort_kernel(const __grid_constant__ RouteParams p) {
  __shared__ int places[kThreads];
  __shared__ int sums[kWarps];
  __shared__ int used_tiles;
  const int rows = p.ids.rows;
  const int top_k = p.ids.cols;
  const int thread = threadIdx.x;
  const auto expert_of = [&](int i) { return *element_of<int32_t>(p.ids, i / top_k, i % top_k); };
  allow_next();
  places[thread] = 0;
  wait_for_previous();
  __syncthreads();
#pragma unroll 4
  for (int i = thread; i < rows * top_k; i += kThreads) {
    if (const int id = expert_of(i); p.held.holds(id)) atomicAdd(&places[id - p.held.first], 1);
  }
  __syncthreads();
  const int count = places[thread];
  const int first = rows + block_sum_before(count, sums);
  int tile = ceil_div(rows, p.tile_rows) + block_sum_before(ceil_div(count, p.tile_rows), sums);
  for (int done = 0; done < count; done += p.tile_rows) {
    p.lists.tiles[tile++] = {thread, first + done, min(p.tile_rows, count - done)};
  }
  places[thread] = first;
  if (thread == kThreads - 1) used_tiles = tile;
  __syncthreads();
  for (int i = used_tiles + thread; i < p.tiles; i += kThreads) p.lists.tiles[i] = {};
#pragma unroll 4
  for (int i = thread; i < rows * top_k; i += kThreads) {
    const int id = expert_of(i);
    if (!p.held.holds(id)) continue;
    const int place = atomicAdd(&places[id - p.held.first], 1);
    p.lists.slots[place] = i + i / top_k;
    p.lists.weights[place] = p.weights[i];
  }
  for (int row = thread; row < rows; row += kThreads) {
    p.lists.slots[row] = row * (top_k + 1) + top_k;
    p.lists.weights[row] = p.shared_share;
  }
}

struct SumParams {
  Tensor results;
  int slots;
  Tensor out;
  Tensor ids;
  ExpertRange held;
};

__global__ void mx_sum_kernel(const __grid_constant__ SumParams p) {
  allow_next();
  wait_for_previous();
  const int col = 8 * (blockIdx.y * kSumThreads + threadIdx.x);
  if (col >= p.out.cols) return;
  float sums[8] = {};
  for (int first = 0; first < p.slots; first += 8) {
    uint4 pieces[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int slot = min(first + i, p.slots - 1);
      const uint4 piece = piece_of(p.results, blockIdx.x * p.slots + slot, col);
      const bool present = slot < p.ids.cols
                               ? p.held.holds(*element_of<int32_t>(p.ids, blockIdx.x, slot))
                               : first + i == slot;
      pieces[i] = present ? piece : uint4{};
    }
#pragma unroll
    for (const uint4& piece : pieces) {
      float values[8];
      unpack_bf16(piece, values);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] += values[i];
    }
  }
  piece_of(p.out, blockIdx.x, col) = pack_bf16(sums);
}

}  // namespace

void mx_experts(Queue& queue, const MxExpertsArgs& args) {
  const int rows = args.x.rows;
  const int experts = args.logits.cols;
  const int routed = rows * args.ids.cols;
  const int slots = routed + rows;
  const mx::Packed gate_up = mx::Packed::of(*args.routed.gate_up);
  const auto most_tiles = [&](int tile_rows) {
    return ceil_div(rows, tile_rows) + std::min(routed, gate_up.count + routed / tile_rows);
  };
  const int tile_rows =
      mx::choose_tile_rows(queue, gate_up, static_cast<double>(routed) / experts, true);
  const int tiles = most_tiles(tile_rows);

  auto scope = queue.scratch().scope();
  const mx::Lists lists{scope.take_array<mx::Tile>(most_tiles(8)), scope.take_array<int32_t>(slots),
                        scope.take_array<float>(slots)};
  const RouteParams route{
      args.logits, args.bias, args.scale, args.ids,           scope.take_array<float>(routed),
      lists,       tile_rows, tiles,      args.routed.held(), args.shared_share};
  const Tensor inner = scope.take(slots, args.routed.down->shape.cols);
  const Tensor results = scope.take(slots, args.x.cols);

  queue.launch(experts <= 12 * kWarpSize ? mx_route_kernel<12> : mx_route_kernel<kWarps>,
               {.grid = dim3(rows), .threads = round_up(experts, kWarpSize)}, route);
  if (rows > 1) queue.launch(mx_sort_kernel, {.threads = kThreads}, route);
  mx::multiply(queue, {gate_up, args.x, inner, args.rounds, rows, tile_rows, tiles, lists,
                       mx::Packed::of(*args.shared.gate_up), args.ids.cols + 1, args.limit});
  mx::multiply(queue, {mx::Packed::of(*args.routed.down), inner, results, false, rows, tile_rows,
                       tiles, lists, mx::Packed::of(*args.shared.down), 1, 0, true});
  queue.launch(
      mx_sum_kernel,
      {.grid = dim3(rows, ceil_div(args.out.cols, 8 * kSumThreads)), .threads = kSumThreads},
      SumParams{results, args.ids.cols + 1, args.out, args.ids, args.routed.held()});
}

}  // namespace plait::cuda
