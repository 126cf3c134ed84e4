// choose_entries, as a tournament, and merge_choices.
// Work   A block keeps the best of a span of a row's contenders. The winners of all spans meet in
//        the next round. A row's round with a single span is its last.
// Order  Every round keeps contenders in ascending order, so ties go to the lower one throughout.
#include <algorithm>

#include "backends/cuda/kernels.h"
#include "backends/cuda/ptx/select.cuh"

namespace plait::cuda {
namespace {

using namespace selection;

static_assert(kMostChosen <= kMostKept && kMostMerged <= kSpan);

struct Params {
  ChooseEntriesArgs args;
  const RowInfo* rows;
  int round;
  // Where in a row of `work` this round's contenders are, and the next's: rank, then index.
  int from;
  int to;
};

PLAIT_HOST_DEVICE int winners_of(int count, int kept) {
  return count / kSpan * kept + (count % kSpan < kept ? count % kSpan : kept);
}

// Who contends in a round.
enum class Field { kEntries, kBlocksOfEight, kBlocks, kWinners };

template <Field kField>
__device__ __forceinline__ uint32_t rank_in(const Params& p, int row, int index, int count) {
  const ChooseEntriesArgs& args = p.args;
  if (kField == Field::kWinners) return *element_of<uint32_t>(args.work, row, p.from + 2 * index);
  const float* scores = element_of<float>(args.scores, row);
  if (kField == Field::kEntries) return rank_of(scores[index]);
  // The last block always wins, and may be short.
  if (kField == Field::kBlocks && index == count - 1) return UINT32_MAX;
  float best = -INFINITY;
  if (kField == Field::kBlocksOfEight) {
    float values[8];
    load_values(scores + (index == count - 1 ? 0 : 8 * index), values);
#pragma unroll
    for (const float value : values) best = fmaxf(best, value);
  } else {
#pragma unroll 1
    for (int i = 0; i < args.scores_each(); ++i)
      best = fmaxf(best, scores[index * args.scores_each() + i]);
  }
  return index == count - 1 ? UINT32_MAX : rank_of(best);
}

__device__ void write_choice(const ChooseEntriesArgs& args, int row, int place, int index,
                             uint32_t rank) {
  *element_of<int32_t>(args.out, row, place) = args.id(row, index);
  if (args.merits.cols > 0) *element_of<float>(args.merits, row, place) = value_of(rank);
}

template <Field kField>
__device__ __forceinline__ void play_span(const Params& p, int row, int span, int count) {
  const ChooseEntriesArgs& args = p.args;
  const int first = span * kSpan;
  const int size = min(kSpan, count - first);
  const auto* contenders =
      reinterpret_cast<const uint2*>(element_of<uint32_t>(args.work, row, p.from)) + first;
  auto* winners =
      reinterpret_cast<uint2*>(element_of<uint32_t>(args.work, row, p.to)) + span * args.out.cols;
  const auto rank_at = [&](int i) { return rank_in<kField>(p, row, first + i, count); };
  keep_best(size, min(size, args.out.cols), rank_at, [&](int place, int i) {
    const uint32_t index = kField == Field::kWinners ? contenders[i].y : first + i;
    if (count <= kSpan) {
      write_choice(args, row, place, index, args.merits.cols > 0 ? rank_at(i) : 0);
    } else {
      winners[place] = {rank_at(i), index};
    }
  });
}

// A multiprocessor of compute capability 8.6, 8.9 or 12.x has too few threads for two.
constexpr int kBlocksPerSm = PLAIT_HOPPER ? 2 : 1;

template <Field kField>
__global__ void __launch_bounds__(kThreads, kField == Field::kBlocksOfEight ? 1 : kBlocksPerSm)
    choose_kernel(const __grid_constant__ Params p) {
  const ChooseEntriesArgs& args = p.args;
  const int row = blockIdx.x;
  const int kept = args.out.cols;
  allow_next();
  int count = args.count(p.rows[args.eligible.first_row + row]);
  for (int round = 0; round < p.round; ++round)
    count = count <= kSpan ? 0 : winners_of(count, kept);
  if (blockIdx.y > 0 && static_cast<int>(blockIdx.y) * kSpan >= count) return;
  wait_for_previous();
  if (kField != Field::kWinners && count <= kept) {
    for (int i = threadIdx.x; i < kept; i += kThreads) {
      if (i < count) {
        write_choice(args, row, i, i, args.merits.cols > 0 ? rank_in<kField>(p, row, i, count) : 0);
      } else {
        *element_of<int32_t>(args.out, row, i) = kNoEntry;
      }
    }
    return;
  }
  for (int span = blockIdx.y; span * kSpan < count; span += gridDim.y)
    play_span<kField>(p, row, span, count);
}

struct MergeParams {
  MergeChoicesArgs args;
  const RowInfo* rows;
};

// How many of a list's ids are below `id`. As unsigned numbers, they ascend to the end.
__device__ int count_below(const uint32_t* ids, int count, uint32_t id) {
  int low = 0;
  while (low < count) {
    const int middle = (low + count) / 2;
    ids[middle] < id ? low = middle + 1 : count = middle;
  }
  return low;
}

// Merges the lists by id, and plays one span. Of an id's copies, the first stands for all.
__global__ void __launch_bounds__(kThreads)
    merge_choices_kernel(const __grid_constant__ MergeParams p) {
  constexpr uint32_t kLeastRank = 1;
  const MergeChoicesArgs& args = p.args;
  const int row = blockIdx.x;
  const int kept = args.out.cols;
  const int size = args.ids.count * kept;
  allow_next();
  const int visible = args.eligible.keys.visible(p.rows[args.eligible.first_row + row]);
  const int blocks = args.by_blocks > 0 ? ceil_div(visible, args.by_blocks) : 0;
  wait_for_previous();
  auto* out = element_of<int32_t>(args.out, row);
  if (args.by_blocks > 0 && blocks <= kept) {
    for (int i = threadIdx.x; i < kept; i += kThreads) out[i] = i < blocks ? i : kNoEntry;
    return;
  }
  auto* merged = reinterpret_cast<uint2*>(element_of<uint32_t>(args.work, row));
  for (int i = threadIdx.x; i < size; i += kThreads) {
    const int list = i / kept;
    const uint32_t id = *element_of<uint32_t>(args.ids[list], row, i % kept);
    const bool present = static_cast<int32_t>(id) != kNoEntry;
    int place = i % kept;
    uint32_t rank = kLeastRank;
    bool first_copy = true;
    for (int other = 0; other < args.ids.count; ++other) {
      const auto* ids = element_of<uint32_t>(args.ids[other], row);
      const int below = count_below(ids, kept, id);
      const bool copy = below < kept && ids[below] == id;
      if (other > list) place += below;
      if (other < list) place += present ? below + copy : kept;
      first_copy = first_copy && !(copy && other < list);
      if (copy && present)
        rank = max(rank, rank_of(*element_of<float>(args.merits[other], row, below)));
    }
    if (present && static_cast<int32_t>(id) == blocks - 1) rank = UINT32_MAX;
    merged[place] = {first_copy ? rank : kLeastRank, id};
  }
  __syncthreads();
  keep_best(
      size, kept, [&](int i) { return merged[i].x; },
      [&](int place, int i) { out[place] = static_cast<int32_t>(merged[i].y); });
}

}  // namespace

void choose_entries(Queue& queue, const ChooseEntriesArgs& args) {
  const int rows = args.out.rows;
  PLAIT_CHECK(args.out.cols <= kMostChosen);
  Params params{args, args.eligible.batch->rows};
  const bool by_eight =
      args.scores_each() == 8 && args.scores.stride % 4 == 0 && args.scores.cols >= 8;
  const auto first_round = args.by_blocks == 0 ? choose_kernel<Field::kEntries>
                           : by_eight          ? choose_kernel<Field::kBlocksOfEight>
                                               : choose_kernel<Field::kBlocks>;
  for (int most = ceil_div(args.scores.cols, args.scores_each());; ++params.round) {
    const int spans =
        std::clamp(2 * queue.sm_count() / std::max(rows, 1), 1, ceil_div(most, kSpan));
    queue.launch(params.round == 0 ? first_round : choose_kernel<Field::kWinners>,
                 {.grid = dim3(rows, spans), .threads = kThreads}, params);
    if (most <= kSpan) return;
    most = winners_of(most, args.out.cols);
    params.from = params.to;
    params.to += 2 * most;
    PLAIT_CHECK(params.to <= args.work.cols && args.work.stride % 2 == 0);
  }
}

void merge_choices(Queue& queue, const MergeChoicesArgs& args) {
  PLAIT_CHECK(args.out.cols <= kMostChosen);
  PLAIT_CHECK(args.ids.count * args.out.cols <= kMostMerged && args.work.stride % 2 == 0);
  queue.launch(merge_choices_kernel, {.grid = dim3(args.out.rows), .threads = kThreads},
               MergeParams{args, args.eligible.batch->rows});
}

}  // namespace plait::cuda
