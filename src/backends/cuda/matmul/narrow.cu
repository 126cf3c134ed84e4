#include <algorithm>

#include "backends/cuda/matmul/narrow.h"
#include "backends/cuda/matmul/output.cuh"
#include "backends/cuda/matmul/strips.cuh"

namespace plait::cuda {
namespace {

constexpr int kMaxLines = 8;
constexpr int kMaxJobs = 4;
// With several rows, this kernel beats the others only for small matrices: every block prepares its
// rows itself, and each group of them reads all the weights.
constexpr int64_t kMostPairBytes = 28 << 20;
constexpr int64_t kMostGroupedBytes = 15 << 20;
constexpr int kMaxGroups = 16;

// One projection. A unit is a strip of its outputs: one strip of weights, or two when gated.
struct Job {
  PackedMatrix weight;
  Output out;
  StripLayout layout;
  int first_block;
  int units_per_block;
};

struct NarrowParams {
  Rows rows;
  Prefetch prefetch;
  bool holds_next;
  int blocks_per_group;
  int blocks;  // That have work.
  int job_count;
  Job jobs[kMaxJobs];
};

#if PLAIT_HOPPER
__device__ void prefetch_steadily(const Prefetch& prefetch, int block, int blocks) {
  constexpr int kBytesPerCycle = kMemoryBytesPerCycle - 100;  // The running kernels need the rest.
  constexpr int kChunkBytes = Prefetch::kChunkBytes;
  const int stride = blocks * kChunkBytes;
  Pace pace(stride / kBytesPerCycle);
  for (int at = block * kChunkBytes; at < prefetch.bytes; at += stride, pace.advance()) {
    pace.wait();
    bulk_prefetch(prefetch.data + at, kChunkBytes);
  }
}
#endif

// Each group of kLines rows has blocks for all the jobs' units. For a lone row, two blocks leave
// enough registers for a mixer's block between them.
template <Family kFamily, int kLines, bool kNormed, int kHeld>
__global__ void __launch_bounds__(kStripThreads, kLines == 1 && kHeld <= 3 ? 4 : 2)
    narrow_kernel(const __grid_constant__ NarrowParams p) {
#if PLAIT_HOPPER
  if (!p.holds_next) allow_next();
  if (blockIdx.x >= p.blocks) {
    if (threadIdx.x == 0)
      prefetch_steadily(p.prefetch, blockIdx.x - p.blocks, gridDim.x - p.blocks);
    __syncwarp();
    return p.holds_next ? keep_place() : wait_for_previous();
  }
  const int group = blockIdx.x / p.blocks_per_group;
  const int block = blockIdx.x - group * p.blocks_per_group;
  int which = 0;
  while (which + 1 < p.job_count && block >= p.jobs[which + 1].first_block) ++which;
  const Job& job = p.jobs[which];
  const int first_unit = (block - job.first_block) * job.units_per_block;
  const int gated = job.weight.gated ? 1 : 0;
  const int strips = min(job.units_per_block, strip_count(job.weight.rows) - first_unit) << gated;
  const int first_line = group * kLines;
  const int lines = min(kLines, p.rows.count - first_line);

  const auto piece_at = [&](int strip, int block) {
    return Piece::of<kFamily>(job.weight, strip & gated, first_unit + (strip >> gated), block);
  };
  StripStream<kFamily, kLines> stream(job.layout, job.weight, strips);
  stream.start(piece_at);
  RowReader<kStripWarps, kHeld, kNormed> reader(p.rows, first_line, lines);

  // In each round a thread has one sum. Gate and up lie in the two halves of a warp.
  const int round_strips = job.layout.round_strips;
  const int row = threadIdx.x % kStripRows;
  const int line = threadIdx.x / kStripRows / round_strips;
  const int own_strip = threadIdx.x / kStripRows - line * round_strips;
  const auto column = [&](int strip) {
    const int col = shuffle_row((first_unit + (strip >> gated)) * kStripRows + row);
    return line < lines && strip < strips && col < job.out.cols ? col : -1;
  };
  int col = column(own_strip);
  RowFactor factor = stream.factor(job.weight, own_strip & gated, col);
  stream.fill_and_wait(p.rows.settled);
  reader.start();
  if (p.holds_next) allow_next();
  Addends addends = col >= 0 ? load_addends(job.out, first_line + line, col) : Addends{};
  stream.read_lines(reader);

  for (int first = 0;;) {
    stream.multiply(first, piece_at);
    float sum =
        col >= 0 ? stream.sum(line, first + own_strip, row, 0, job.weight.blocks, factor) : 0;
    if (gated != 0) sum = silu(sum) * __shfl_down_sync(kAllLanes, sum, kStripRows);
    if (col >= 0 && (own_strip & gated) == 0) {
      store_output(job.out, first_line + line, col, sum, addends);
    }
    first += round_strips;
    if (first >= strips) return wait_for_previous();
    col = column(first + own_strip);
    factor = stream.factor(job.weight, own_strip & gated, col);
    if (col >= 0) addends = load_addends(job.out, first_line + line, col);
    __syncthreads();
  }
#endif
}

int unit_pieces(const Job& job) { return job.weight.blocks * job.weight.sections_per_matrix(); }

// Gives every block about as many bytes.
int share_out(std::span<Job> jobs, int64_t pieces, int most_blocks) {
  for (int64_t share = ceil_div(pieces, most_blocks);; share += 1 + share / 256) {
    int blocks = 0;
    for (Job& job : jobs) {
      job.first_block = blocks;
      job.units_per_block = std::max<int>(1, share / unit_pieces(job));
      blocks += ceil_div(strip_count(job.weight.rows), job.units_per_block);
    }
    if (blocks <= most_blocks) return blocks;
  }
}

// More lines in a block mean more rows to read; fewer mean more groups, and so more weights.
int choose_lines(const Rows& rows, Family family, int64_t pieces, int units, int blocks) {
  const auto nanoseconds = [&](int lines) {
    const int blocks_per_group = blocks / ceil_div(rows.count, lines);
    if (blocks_per_group == 0) return INT64_MAX;
    const int64_t turns = ceil_div(ceil_div(units, blocks_per_group) * pieces / units, 16);
    return 600 * ceil_div(std::min(lines, rows.count) * rows.spans(), kStripWarps) +
           (family == Family::kExpanded ? 700 : 350 + 80 * lines) * turns;
  };
  return std::ranges::min({1, 2, 4, kMaxLines}, {}, nanoseconds);
}

template <Family kFamily, bool kNormed>
auto kernel_for(int lines, int spans) {
  constexpr int kFew = kNormed ? 1 : 3;
  constexpr int kMany = kNormed ? 3 : 9;
  if (lines == 1 && spans <= kFew * kStripWarps) return narrow_kernel<kFamily, 1, kNormed, kFew>;
  if (lines == 1) return narrow_kernel<kFamily, 1, kNormed, kMany>;
  if (lines == 2) return narrow_kernel<kFamily, 2, kNormed, kMany>;
  return lines == 4 ? narrow_kernel<kFamily, 4, kNormed, kMany>
                    : narrow_kernel<kFamily, kMaxLines, kNormed, kMany>;
}

// Nothing if no one kernel takes them all.
std::optional<Family> common_family(std::span<const Job> jobs) {
  std::optional<Family> family;
  for (const Job& job : jobs) {
    if (job.weight.pieces.format == WeightFormat::kBF16) continue;
    if (family && family != job.weight.family()) return std::nullopt;
    family = job.weight.family();
  }
  return family.value_or(Family::kBlockScaled);
}

bool beats_tiles(Family family, int rows, int64_t bytes) {
  const int groups = ceil_div(rows, kMaxLines);
  // Expanding costs the same for one row as for eight, and those tiles are narrow too.
  if (family == Family::kExpanded) return groups == 1 || groups * bytes <= kMostGroupedBytes / 4;
  return rows == 1 || groups * bytes <= (rows == 2 ? kMostPairBytes : kMostGroupedBytes);
}

struct Plan {
  NarrowParams params;
  Family family;
  int lines;
  int shared_bytes;
};

std::optional<Plan> plan(Queue& queue, const Rows& rows, std::span<const Projection> projections,
                         const NarrowOptions& options) {
  const int least_groups = ceil_div(rows.count, kMaxLines);
  if (!queue.hopper() || queue.scratch().measuring() || rows.count == 0 ||
      least_groups > kMaxGroups || projections.size() > kMaxJobs) {
    return std::nullopt;
  }
  NarrowParams params{.rows = rows, .prefetch = options.prefetch, .holds_next = options.holds_next};
  int units = 0;
  int64_t pieces = 0;
  for (const Projection& projection : projections) {
    Job& job = params.jobs[params.job_count++];
    job = {.weight = PackedMatrix::of(*projection.weight),
           .out = Output::of(projection.out, projection.bias, options.accumulate)};
    units += strip_count(job.weight.rows);
    pieces += int64_t{strip_count(job.weight.rows)} * unit_pieces(job);
  }
  const std::span jobs(params.jobs, params.job_count);
  const std::optional<Family> family = common_family(jobs);
  if (!family || !beats_tiles(*family, rows.count, pieces * kPieceElementBytes))
    return std::nullopt;

  const int most_blocks = queue.sm_count();
  const int lines = choose_lines(rows, *family, pieces, units, most_blocks);
  const int groups = ceil_div(rows.count, lines);
  params.blocks_per_group =
      share_out(jobs, pieces, std::max(most_blocks / groups, params.job_count));
  params.blocks = groups * params.blocks_per_group;

  int shared_bytes = 0;
  for (Job& job : jobs) {
    const int sections = job.weight.sections_per_matrix();
    const auto layout = StripLayout::fit(queue, {.weight = job.weight,
                                                 .blocks = job.weight.blocks,
                                                 .strips = job.units_per_block * sections,
                                                 .together = sections,
                                                 .lines = lines});
    if (!layout) return std::nullopt;
    job.layout = *layout;
    shared_bytes = std::max(shared_bytes, layout->bytes);
  }
  return Plan{params, *family, lines, shared_bytes};
}

}  // namespace

bool suits_narrow(Queue& queue, const Rows& rows, const Projection& projection) {
  return plan(queue, rows, {&projection, 1}, {}).has_value();
}

bool multiply_narrow(Queue& queue, const Rows& rows, std::span<const Projection> projections,
                     const NarrowOptions& options) {
  const std::optional<Plan> found = plan(queue, rows, projections, options);
  if (!found) return false;
  with_family(found->family, [&](auto kind) {
    queue.launch(rows.norm.weight != nullptr ? kernel_for<kind, true>(found->lines, rows.spans())
                                             : kernel_for<kind, false>(found->lines, rows.spans()),
                 StripLayout::launch(queue, found->params.blocks, found->shared_bytes),
                 found->params);
  });
  return true;
}

}  // namespace plait::cuda
