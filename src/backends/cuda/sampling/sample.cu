// Drawing tokens. Contract: ops/sample.h.
// Work      The whole GPU reads the logits once, and keeps each group's leader. Then a block for
//           each row finds what the filters keep, and draws. With a small top_k it reads only about
//           that many groups again; without one it makes a few passes over the row.
// Order     None matters: see search.cuh.
// Roofline  Memory: one read of the logits.
#include "backends/cuda/kernels.h"
#include "backends/cuda/sampling/search.cuh"

namespace plait::cuda {
namespace sampling {
namespace {

constexpr int kLeaderWarps = 8;
constexpr int kGroupsPerWarp = 4;

// Below this z a token has no mass, and noise, which lies between −3 and 17, cannot lift it over
// the first token.
constexpr float kHopelessZ = -30.0F;

struct SampleParams {
  Rows rows;
  const int32_t* sample_rows;
  const RowInfo* batch_rows;
  SlotTables slots;
  int32_t* tokens;
};

__global__ void __launch_bounds__(kLeaderWarps* kWarpSize) leaders_kernel(const Rows rows) {
  allow_next();
  const Row row = rows[blockIdx.y];
  const int first = (blockIdx.x * kLeaderWarps + threadIdx.x / kWarpSize) * kGroupsPerWarp;
  const int lane = threadIdx.x % kWarpSize;
  wait_for_previous();
  Four fours[kGroupsPerWarp];
#pragma unroll
  for (int i = 0; i < kGroupsPerWarp; ++i) fours[i] = row.load(first + i);
  Key own = 0;
  bool own_sound = true;
#pragma unroll
  for (int i = 0; i < kGroupsPerWarp; ++i) {
    const Key leader = fours[i].leader();
    const bool sound = fours[i].sound();
    if (lane != i) continue;
    own = leader;
    own_sound = sound;
  }
  if (lane >= kGroupsPerWarp || first + lane >= row.groups) return;
  row.leaders[first + lane] = own;
  row.sound[first + lane] = own_sound;
}

// The part of SamplerSettings that a draw keeps in registers.
struct Filters {
  uint64_t key;
  float temperature;
  int top_k;
  float top_p;
  float min_p;

  __device__ Filters(const SamplerSettings& all)
      : key(all.key),
        temperature(all.temperature),
        top_k(all.top_k),
        top_p(all.top_p),
        min_p(all.min_p) {}
};

// The contract's arithmetic for one draw.
struct Draw {
  Filters settings;
  int position;
  float best;

  __device__ float z(float logit) const { return below_best(logit, best) / settings.temperature; }

  __device__ bool passes_min_p(float z) const {
    return settings.min_p <= 0 || z == 0 || expf(z) >= settings.min_p;
  }

  // Zero for a token that min_p drops.
  __device__ Weight mass(float logit) const {
    const float scaled = z(logit);
    return passes_min_p(scaled) ? static_cast<Weight>(expf(scaled) * kMassOne) : 0;
  }

  // top_p keeps a token if the mass before it is under this.
  __device__ Weight mass_limit(Weight total) const {
    if (settings.top_p >= 1) return ~Weight{0};
    return max(static_cast<Weight>(ceil(double{settings.top_p} * static_cast<double>(total))),
               Weight{1});
  }

  // The token with the largest of these is drawn.
  __device__ Key entry(float z, int token) const {
    return key_of(z + gumbel_noise(settings.key, position, token), token);
  }

  // More than the token's noise, and quicker to find: −ln u is at least 1 − u.
  __device__ float noise_bound(int token) const {
    return 0.01F -
           __logf(1.0F - unit_interval(keyed_bits(keyed_bits(settings.key, position), token)));
  }

  // No token under this can be drawn or add mass.
  __device__ Key floor() const {
    const float least_z = fmaxf(kHopelessZ, logf(fminf(settings.min_p, 1.0F)) - 0.01F);
    return key_of(canonical(fmaf(least_z, settings.temperature, best)), kTokenMask);
  }
};

// The first `count` tokens of a sorted list, two to a lane. Each warp does the same.
class Shortlist {
 public:
  __device__ Shortlist(const Draw& draw, const Key* listed, int count) {
    Weight masses[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int index = 2 * (threadIdx.x % kWarpSize) + i;
      const Key key = listed[min(index, count - 1)];
      const float z = draw.z(logit_of(key));
      masses[i] = index < count ? draw.mass(logit_of(key)) : 0;
      entries_[i] = index < count && draw.passes_min_p(z) ? draw.entry(z, token_of(key)) : 0;
    }
    const Weight through = lane_prefix_sum(masses[0] + masses[1]);
    before_[1] = through - masses[1];
    before_[0] = before_[1] - masses[0];
    mass_ = __shfl_sync(kAllLanes, through, kWarpSize - 1);
  }

  __device__ Weight mass() const { return mass_; }

  __device__ int winner(Weight limit) const {
    return token_of(
        warp_max(max(before_[0] < limit ? entries_[0] : 0, before_[1] < limit ? entries_[1] : 0)));
  }

 private:
  Key entries_[2];
  Weight before_[2];
  Weight mass_;
};

// For a top_k that is off (0), or longer than the list of `count` tokens.
__device__ int draw_widely(Search& search, const Row& row, const Draw& draw, int top_k, int count) {
  Key floor = draw.floor();
  if (top_k > 0) floor = search.cut_by_count(row, floor, top_k);
  if (draw.settings.top_p < 1) {
    Weight own = 0;
    search.for_each(row, floor, [&](Key, float logit) { own += draw.mass(logit); });
    const Weight limit = draw.mass_limit(search.sum(own).total);
    const Shortlist shortlist(draw, search.listed, count);
    if (shortlist.mass() >= limit) return shortlist.winner(limit);
    floor = search.cut(row, floor, limit, [&](float logit) { return draw.mass(logit); });
  }

  Key winner = draw.entry(0, token_of(search.listed[0]));
  float to_beat = logit_of(winner);
  search.for_each(row, floor, [&](Key key, float logit) {
    const float z = draw.z(logit);
    if (z + draw.noise_bound(token_of(key)) < to_beat || !draw.passes_min_p(z)) return;
    winner = max(winner, draw.entry(z, token_of(key)));
    to_beat = logit_of(winner);
  });
  return token_of(search.largest(winner));
}

// The result is that of the first warp.
__device__ int draw_token(Search& search, const Row& row, const Filters& settings, int position) {
  if (settings.temperature == 0) return token_of(search.first_key(row));

  const int top_k = settings.top_k > 0 ? min(settings.top_k, row.vocabulary) : row.vocabulary;
  const int count = min(top_k, kMaxListed);
  search.list_first(row, count);
  const Draw draw{settings, position, logit_of(search.listed[0])};
  if (top_k > count)
    return draw_widely(search, row, draw, top_k < row.vocabulary ? top_k : 0, count);
  if (threadIdx.x >= kWarpSize) return 0;
  const Shortlist shortlist(draw, search.listed, count);
  return shortlist.winner(draw.mass_limit(shortlist.mass()));
}

__global__ void __launch_bounds__(kSearchThreads, 2) draw_kernel(const SampleParams p) {
  __shared__ Search search;
  allow_next();
  const RowInfo info = p.batch_rows[p.sample_rows[blockIdx.x]];
  if (info.slot == kPaddingSlot) return wait_for_previous();
  const Filters settings = p.slots.settings[info.slot];
  wait_for_previous();
  const Row row = p.rows[blockIdx.x];
  bool sound = true;
  for (int group = threadIdx.x; group < row.groups; group += kSearchThreads)
    sound &= row.sound[group];
  const int token = draw_token(search, row, settings, info.position + 1);
  sound = __syncthreads_and(sound) != 0;
  if (threadIdx.x > 0) return;
  p.slots.token(info.slot, info.position + 1) = token;
  p.tokens[blockIdx.x] = sound ? token : kUnsoundDraw;
}

__global__ void __launch_bounds__(kSearchThreads, 2) filter_kernel(const SampleParams p) {
  __shared__ Search search;
  allow_next();
  wait_for_previous();
  const int slot = p.batch_rows[p.sample_rows[blockIdx.x]].slot;
  if (slot == kPaddingSlot || p.slots.settings[slot].temperature == 0) return;
  const Row row = p.rows[blockIdx.x];
  const Draw draw{p.slots.settings[slot], 0, logit_of(search.first_key(row))};
  Key floor = key_of(-INFINITY, row.vocabulary - 1);
  if (draw.settings.top_k > 0) floor = search.cut_by_count(row, floor, draw.settings.top_k);
  if (draw.settings.top_p < 1) {
    Weight own = 0;
    search.for_each(row, floor, [&](Key, float logit) { own += draw.mass(logit); });
    const Weight limit = draw.mass_limit(search.sum(own).total);
    floor = search.cut(row, floor, limit, [&](float logit) { return draw.mass(logit); });
  }
  __syncthreads();
  auto* logits = const_cast<float*>(row.logits);
  for (int token = threadIdx.x; token < row.vocabulary; token += kSearchThreads) {
    const float logit = canonical(logits[token]);
    const bool kept = key_of(logit, token) >= floor && draw.passes_min_p(draw.z(logit));
    logits[token] = kept ? logit / draw.settings.temperature : -INFINITY;
  }
}

// Finds the leaders, and then runs `kernel` with a block for each row.
void launch(Queue& queue, void (*kernel)(SampleParams), const Batch& batch, const Tensor& logits,
            int32_t* tokens) {
  const int samples = batch.shape.samples;
  if (samples == 0) return;
  auto scratch = queue.scratch().scope();
  const Rows rows = take_rows(scratch, logits);
  find_leaders(queue, rows, samples);
  queue.launch(kernel, {.grid = dim3(samples), .threads = kSearchThreads},
               SampleParams{rows, batch.sample_rows, batch.rows, batch.slots, tokens});
}

}  // namespace

void find_leaders(Queue& queue, const Rows& rows, int count) {
  const dim3 grid(ceil_div(rows.first.groups, kLeaderWarps * kGroupsPerWarp), count);
  queue.launch(leaders_kernel, {.grid = grid, .threads = kLeaderWarps * kWarpSize}, rows);
}

}  // namespace sampling

void sample(Queue& queue, const SampleArgs& args) {
  sampling::launch(queue, sampling::draw_kernel, *args.batch, args.logits, args.tokens);
}

void filter(Queue& queue, const FilterArgs& args) {
  sampling::launch(queue, sampling::filter_kernel, *args.batch, args.logits, nullptr);
}

}  // namespace plait::cuda
