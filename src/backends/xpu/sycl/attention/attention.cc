// Attention's first three steps, and the merging of segments. attend.h has the rest.
#include "backends/xpu/sycl/attention/attend.h"
#include "backends/xpu/sycl/kernels.h"

namespace plait::xpu {
namespace {

// Generating rows take turns at the room for their segments.
constexpr int kRowsAtOnce = 64;

// Steps 1 and 2, by a sub-group. `store(i, value)` takes each dimension.
template <typename Store>
void position_head(Thread thread, const uint16_t* x, int dim, const Norm& norm, const Rope& rope,
                   int position, const Store& store) {
  float factor = 1;
  if (norm.weight != nullptr) {
    float squares = 0;
    for (int i = thread.lane(); i < dim; i += kLanes)
      squares = sycl::fma(bf16_to_float(x[i]), bf16_to_float(x[i]), squares);
    factor = inverse_rms(thread.sum_lanes(squares), dim, norm.epsilon);
  }
  const auto normed = [&](int i) {
    return bf16_to_float(x[i]) * factor * (norm.weight != nullptr ? norm.weight[i] : 1);
  };
  for (int i = thread.lane(); i < rope.pairs; i += kLanes) {
    const float angle = static_cast<float>(position) * rope.frequencies[i];
    const float cos = sycl::cos(angle) * rope.magnitude;
    const float sin = sycl::sin(angle) * rope.magnitude;
    const float low = normed(i);
    const float high = normed(i + rope.pairs);
    store(i, float_to_bf16(low * cos - high * sin));
    store(i + rope.pairs, float_to_bf16(low * sin + high * cos));
  }
  for (int i = 2 * rope.pairs + thread.lane(); i < dim; i += kLanes)
    store(i, float_to_bf16(normed(i)));
}

// Step 3, for dimension i of a key (0) or a value (1).
void store_cached(const Attending& work, const RowInfo& info, int kind, int kv_head, int i,
                  uint16_t bits) {
  const int place = info.position % kPageTokens;
  const int per_word = work.fp8() ? 4 : 2;
  const int row = kind == 0 ? place : i;
  const int col = kind == 0 ? i : place;
  const int cols = kind == 0 ? work.args.shape.head_dim : kPageTokens;
  const int at = (row - row % kLanes) * cols + (col - col % per_word) * kLanes +
                 row % kLanes * per_word + col % per_word;
  std::byte* page = work.cached(kind, kv_head, info.slot, info.position / kPageTokens);
  if (work.fp8()) {
    page[at] = std::byte{to_e4m3(bf16_to_float(bits) * (1 / work.cache_scale(kind, kv_head)))};
  } else {
    reinterpret_cast<uint16_t*>(page)[at] = bits;
  }
}

// A sub-group for each row's KV heads, and then its query heads.
void position_rows(Queue& queue, const Attending& work) {
  const AttentionShape& shape = work.args.shape;
  const int heads = shape.kv_heads + (work.args.q.empty() ? 0 : shape.heads);
  queue.for_each_sub_group(work.batch.shape.rows, heads, [=](Thread thread, int row, int index) {
    const AttentionArgs& args = work.args;
    const RowInfo info = work.batch.rows[row];
    if (info.slot == kPaddingSlot) return;
    const int dim = args.shape.head_dim;
    if (const int head = index - args.shape.kv_heads; head >= 0) {
      uint16_t* query = work.queries.row<uint16_t>(row) + head * dim;
      return position_head(
          thread, args.q.row<uint16_t>(row) + head * dim * (args.shape.gated ? 2 : 1), dim,
          args.q_norm, args.rope, info.position, [&](int i, uint16_t bits) { query[i] = bits; });
    }
    position_head(thread, args.k.row<uint16_t>(row) + index * dim, dim, args.k_norm, args.rope,
                  info.position,
                  [&](int i, uint16_t bits) { store_cached(work, info, 0, index, i, bits); });
    for (int i = thread.lane(); i < dim; i += kLanes)
      store_cached(work, info, 1, index, i, args.v.row<uint16_t>(row)[index * dim + i]);
  });
}

void attend(Queue& queue, const Attending& work) {
  queue.card().matrix_engines ? attend_on_matrix_engines(queue, work)
                              : launch_attending<VectorUnits>(queue, work);
}

void merge_segments(Queue& queue, const Attending& work) {
  const int dim = work.args.shape.head_dim;
  const int cols = work.args.out.cols;
  queue.for_each_sub_group(work.rows, cols / kLanes, [=](Thread thread, int index, int panel) {
    const int row = work.first_row + index;
    const int head = panel * kLanes / dim;
    const int i = panel * kLanes % dim + thread.lane();
    const RowInfo info = work.batch.rows[row];
    if (info.slot == kPaddingSlot) {
      work.args.out.row<uint16_t>(row)[head * dim + i] = 0;
      return;
    }
    const AttentionMask& mask = work.args.mask;
    const int count =
        Segments(mask.first_seen(info.position), mask.last_seen(info, work.batch.seqs)).count();
    float peak = -INFINITY;
    for (int segment = thread.lane(); segment < count; segment += kLanes)
      peak = sycl::fmax(peak, work.part(row, head, segment)[dim]);
    peak = thread.max_lanes(peak);
    float sum = 0;
    float mass = 0;
    for (int segment = 0; segment < count; ++segment) {
      const float* part = work.part(row, head, segment);
      const float weight = sycl::exp(part[dim] - peak);
      sum = sycl::fma(weight, part[i], sum);
      mass = sycl::fma(weight, part[dim + 1], mass);
    }
    work.write(row, head, i, sum, mass);
  });
}

}  // namespace

void attention(Queue& queue, const AttentionArgs& args) {
  const int dim = args.shape.head_dim;
  if (dim % kOwnDims != 0 || dim > kMostDims) {
    throw ConfigError(
        str("--device xpu has no attention for heads of {} dimensions, only for "
            "multiples of {} up to {}. Use --device cpu.",
            dim, kOwnDims, kMostDims));
  }
  const StepShape& shape = args.batch->shape;
  auto scope = queue.scratch().scope();
  Attending work{*args.batch, args, scope.take(shape.rows, args.out.cols)};
  position_rows(queue, work);
  if (args.q.empty()) return;

  work.first_row = shape.generating_rows;
  work.rows = shape.rows - shape.generating_rows;
  if (work.rows > 0) attend(queue, work);

  work.segments = std::min(kMostSegments, args.batch->slots.max_pages);
  work.parts = scope.take_array<float>(size_t{1} * std::min(shape.generating_rows, kRowsAtOnce) *
                                       args.shape.heads * work.segments * work.part_floats());
  for (work.first_row = 0; work.first_row < shape.generating_rows; work.first_row += work.rows) {
    work.rows = std::min(kRowsAtOnce, shape.generating_rows - work.first_row);
    attend(queue, work);
    merge_segments(queue, work);
  }
}

}  // namespace plait::xpu
