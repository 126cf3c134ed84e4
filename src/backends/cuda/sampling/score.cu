// Log-probabilities. Contract: ops/sample.h.
// Work      A block for each row, which ends at once unless its slot asks. One pass finds the sum
//           of exponentials, the rank and the leaders; the best tokens are then found from those.
// Order     A thread sums its tokens ascending, then lanes and warps combine in a fixed order.
// Roofline  Memory: one read of the rows that ask.
#include "backends/cuda/kernels.h"
#include "backends/cuda/sampling/search.cuh"

namespace plait::cuda {
namespace sampling {
namespace {

static_assert(kMaxTopLogprobs <= kMaxListed);

struct ScoreParams {
  Rows rows;
  const int32_t* sample_rows;
  const RowInfo* batch_rows;
  SlotTables slots;
  int first_prompt_row;
  TokenScore* scores;
  bool as_logits;
};

// Σ exp(logit − best) over some tokens.
struct ExpSum {
  float best;
  float sum;

  __device__ float relative_to(float higher) const {
    return sum * __expf(below_best(best, higher));
  }

  __device__ void add(const float (&logits)[4]) {
    const float higher =
        fmaxf(best, fmaxf(fmaxf(logits[0], logits[1]), fmaxf(logits[2], logits[3])));
    float added = 0;
#pragma unroll
    for (const float logit : logits) added += __expf(below_best(canonical(logit), higher));
    *this = {higher, relative_to(higher) + added};
  }

  template <int kLanes>
  __device__ ExpSum over_lanes() const {
    const float higher = lane_max<kLanes>(best);
    return {higher, lane_sum<kLanes>(relative_to(higher))};
  }
};

__global__ void __launch_bounds__(kSearchThreads, 2) score_kernel(const ScoreParams p) {
  constexpr int kInFlight = 4;
  __shared__ Search search;
  __shared__ ExpSum of_warps[kSearchWarps];
  allow_next();
  const bool prompt = p.first_prompt_row >= 0;
  const RowInfo info =
      p.batch_rows[prompt ? p.first_prompt_row + blockIdx.x : p.sample_rows[blockIdx.x]];
  int asked = kNoLogprobs;
  if (info.slot != kPaddingSlot) {
    const SamplerSettings& settings = p.slots.settings[info.slot];
    asked = prompt ? settings.prompt_logprobs : settings.logprobs;
  }
  wait_for_previous();
  if (asked == kNoLogprobs) return;

  const Row row = p.rows[blockIdx.x];
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  // A prompt's last row may be followed by nothing yet, and so by any value.
  const int token = __ldcg(&p.slots.token(info.slot, info.position + 1));
  const float actual =
      token >= 0 && token < row.vocabulary ? canonical(row.logits[token]) : -INFINITY;

  ExpSum own{-INFINITY, 0};
  int larger = 0;
  for (int first = warp; first < row.groups; first += kInFlight * kSearchWarps) {
    Four fours[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) fours[i] = row.load(first + i * kSearchWarps);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int group = first + i * kSearchWarps;
      if (group >= row.groups) break;
      own.add(fours[i].logits);
#pragma unroll
      for (const float logit : fours[i].logits) larger += logit > actual ? 1 : 0;
      const Key leader = fours[i].leader();
      if (lane == 0) row.leaders[group] = leader;
    }
  }
  own = own.over_lanes<kWarpSize>();
  if (lane == 0) of_warps[warp] = own;
  const int rank = 1 + static_cast<int>(search.sum(larger).total);
  const ExpSum all = of_warps[lane % kSearchWarps].over_lanes<kSearchWarps>();
  const auto logprob = [&](float logit) {
    return p.as_logits ? logit : below_best(logit, all.best) - logf(all.sum);
  };

  const int count = min(min(asked, kMaxTopLogprobs), row.vocabulary);
  const SamplerSettings& settings = p.slots.settings[info.slot];
  const bool lists = !prompt && settings.lists != 0;
  if (count > 0 && !lists) search.list_first(row, count);
  TokenScore& score = p.scores[blockIdx.x];
  if (threadIdx.x == 0) {
    score.actual = {token, logprob(actual)};
    score.rank = rank;
    score.top_count = count;
  }
  if (threadIdx.x < count) {
    const int listed = lists ? settings.listed[threadIdx.x] : 0;
    const Key key =
        lists ? key_of(canonical(row.logits[listed]), listed) : search.listed[threadIdx.x];
    score.top[threadIdx.x] = {token_of(key), logprob(logit_of(key))};
  }
}

}  // namespace
}  // namespace sampling

void score(Queue& queue, const ScoreArgs& args) {
  using namespace sampling;
  if (args.logits.rows == 0) return;
  const Batch& batch = *args.batch;
  auto scratch = queue.scratch().scope();
  queue.launch(score_kernel, {.grid = dim3(args.logits.rows), .threads = kSearchThreads},
               ScoreParams{take_rows(scratch, args.logits), batch.sample_rows, batch.rows,
                           batch.slots, args.first_prompt_row, args.scores, args.as_logits});
}

}  // namespace plait::cuda
