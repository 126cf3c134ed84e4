#include "backends/cuda/matmul/narrow.h"
#include "backends/cuda/matmul/output.cuh"
#include "backends/cuda/matmul/strips.cuh"

namespace plait::cuda {
namespace {

constexpr int kMaxRows = 8;
constexpr int kMaxJobs = 4;
constexpr int kPartialBytesPerRow = 9 << 10;

// One projection. A unit is a strip of its outputs: one strip of weights, or two when gated.
struct Job {
  PackedMatrix weight;
  Output out;
  StripLayout layout;
  int first_block;
  int units_per_block;
  int units_per_round;
};

struct NarrowParams {
  Rows rows;
  int job_count;
  Job jobs[kMaxJobs];
};

__global__ void __launch_bounds__(kStripThreads, 2)
    narrow_kernel(const __grid_constant__ NarrowParams p) {
#if PLAIT_HOPPER
  allow_next();
  int which = 0;
  while (which + 1 < p.job_count && blockIdx.x >= p.jobs[which + 1].first_block) ++which;
  const Job& job = p.jobs[which];
  const int first_unit = (blockIdx.x - job.first_block) * job.units_per_block;
  const int units = min(job.units_per_block, strip_count(job.weight.rows) - first_unit);
  const int gated = job.weight.gated ? 1 : 0;
  const int lines = p.rows.count;

  const auto strip_at = [&](int i) {
    return Strip::of(job.weight, i & gated, first_unit + (i >> gated));
  };
  StripStream stream(job.layout, job.weight.fp8, units << gated);
  stream.start(strip_at);
  const RowReader<kStripWarps, 2> reader(p.rows, 0, lines);

  // In each round, a thread finishes one output.
  const int row = threadIdx.x % kStripRows;
  const int unit = threadIdx.x / kStripRows / lines;
  const int line = threadIdx.x / kStripRows - unit * lines;
  const auto column = [&](int first) {
    const int col = shuffle_row((first_unit + first + unit) * kStripRows + row);
    return unit < job.units_per_round && first + unit < units && col < job.out.cols ? col : -1;
  };
  int col = column(0);
  wait_for_previous();
  Addends addends = col >= 0 ? load_addends(job.out, line, col) : Addends{};
  stream.read_lines(reader);

  for (int first = 0; first < units;) {
    const int end = min(first + job.units_per_round, units);
    stream.multiply<false>(first << gated, end << gated, lines, strip_at);
    if (col >= 0) {
      const int entry = (unit << gated) * lines + line;
      float sum = stream.sum(entry, row);
      if (gated != 0) sum = silu(sum) * stream.sum(entry + lines, row);
      store_output(job.out, line, col, sum, addends);
    }
    first = end;
    col = column(first);
    if (col >= 0) addends = load_addends(job.out, line, col);
    if (first < units) __syncthreads();
  }
#endif
}

// Gives every block about as many bytes, and every multiprocessor at most one block.
int share_out(std::span<Job> jobs, int most_blocks) {
  const auto unit_pieces = [](const Job& job) {
    return job.weight.blocks * job.weight.sections_per_matrix();
  };
  int64_t total = 0;
  for (const Job& job : jobs) total += int64_t{strip_count(job.weight.rows)} * unit_pieces(job);
  for (int64_t share = ceil_div(total, most_blocks);; share += 1 + share / 256) {
    int blocks = 0;
    for (Job& job : jobs) {
      job.first_block = blocks;
      job.units_per_block = std::max<int>(1, share / unit_pieces(job));
      blocks += ceil_div(strip_count(job.weight.rows), job.units_per_block);
    }
    if (blocks <= most_blocks) return blocks;
  }
}

}  // namespace

bool multiply_narrow(Queue& queue, const Rows& rows, std::span<const Projection> projections,
                     bool accumulate) {
  if (!queue.hopper() || rows.count == 0 || rows.count > kMaxRows ||
      projections.size() > kMaxJobs) {
    return false;
  }
  NarrowParams params{.rows = rows};
  for (const Projection& projection : projections) {
    params.jobs[params.job_count++] = {
        .weight = PackedMatrix::of(*projection.weight),
        .out = Output::of(projection.out, projection.bias, accumulate)};
  }
  const std::span jobs(params.jobs, params.job_count);
  const int blocks = share_out(jobs, queue.sm_count());

  size_t shared_bytes = 0;
  for (Job& job : jobs) {
    const int sections = job.weight.sections_per_matrix();
    const int unit_bytes =
        sections * job.weight.blocks * StripLayout::kPartialFloats * sizeof(float);
    job.units_per_round = std::min({job.units_per_block, kStripThreads / kStripRows / rows.count,
                                    std::max(1, kPartialBytesPerRow / unit_bytes)});
    const auto layout = StripLayout::fit(queue, job.weight.blocks, job.units_per_block * sections,
                                         rows.count, job.units_per_round * sections * rows.count);
    if (!layout) return false;
    job.layout = *layout;
    shared_bytes = std::max<size_t>(shared_bytes, layout->bytes);
  }
  queue.launch(narrow_kernel,
               {.grid = dim3(blocks), .threads = kStripThreads, .shared_bytes = shared_bytes},
               params);
  return true;
}

}  // namespace plait::cuda
