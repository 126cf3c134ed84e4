// Gated DeltaNet, by its recurrence for prompts too. Contract: ops/gated_delta.h.
//
// State  The window holds position p's raw qkv in entry p % window_entries(). S is stored
//        transposed, and never holds a draft: the log after it has each draft's (k, v, decay, β).
// Work   Steps 1 to 3 for all rows at once; then the recurrence, in which a sub-group keeps four
//        columns of S in registers through all of a sequence's rows; then step 5. The first two
//        read the window and the log, so it is the third that writes them.
// Order  Lane i sums keys i, i + 16, … ascending, and Thread::sum_lanes the lanes. A 16-bit S is
//        rounded after each generated row, and at the end of a page or a prompt.
#include "backends/xpu/sycl/kernels.h"
#include "backends/xpu/sycl/numbers.h"
#include "backends/xpu/sycl/queue.h"

namespace plait::xpu {
namespace {

constexpr int kColumns = 4;

// What one position does to one value head's matrix.
struct Update {
  float* k;
  float* v;
  float* gates;  // The decay, and β.
};

struct Mixing {
  Batch batch;
  GatedDeltaArgs args;
  int window_entries = 0;
  Tensor inputs;                       // F32: q, k and v, then each value head's gates.
  Tensor outputs;                      // F32: o
  const int32_t* snapshots = nullptr;  // The slot for each row, if the step takes any.

  int32_t snapshot_after(int row) const {
    return snapshots != nullptr ? snapshots[row] : kNoSnapshot;
  }
  int key_head(int head) const { return head / (args.shape.value_heads / args.shape.key_heads); }

  uint16_t* window(int slot, int position) const {
    return reinterpret_cast<uint16_t*>(batch.slots.unit(args.conv_window, slot, 0)) +
           (position & (window_entries - 1)) * args.shape.channels();
  }

  float* query(int row, int head) const {
    return inputs.row<float>(row) + key_head(head) * args.shape.key_dim;
  }

  Update of_row(int row, int head) const {
    const GatedDeltaShape& shape = args.shape;
    const int keys = shape.key_heads * shape.key_dim;
    float* all = inputs.row<float>(row);
    return {query(row, head) + keys, all + 2 * keys + head * shape.value_dim,
            all + shape.channels() + 2 * head};
  }

  Update logged(int slot, int head, int index) const {
    const GatedDeltaShape& shape = args.shape;
    std::byte* log = batch.slots.unit(args.matrices, slot, head) +
                     size_of(shape.state_dtype) * shape.key_dim * shape.value_dim;
    float* k = reinterpret_cast<float*>(log) + index * (shape.key_dim + shape.value_dim + 4);
    return {k, k + shape.key_dim, k + shape.key_dim + shape.value_dim};
  }

  // Of the sequence's row i, or with a negative i, of a position that it recalls.
  Update update(const SeqInfo& seq, int head, int i) const {
    return i < 0 ? logged(seq.slot, head, seq.recalled + i) : of_row(seq.first_row + i, head);
  }
};

const int32_t* list_snapshots(Queue& queue, Scratch::Scope& scope, const Batch& batch) {
  auto* slots = scope.take_array<int32_t>(batch.shape.rows);
  if (batch.snapshots.empty()) return nullptr;
  queue.for_each(1, batch.shape.rows, [=](int, int row) { slots[row] = kNoSnapshot; });
  std::array<Snapshot, 64> some{};  // A kernel's arguments carry them.
  for (size_t done = 0; done < batch.snapshots.size(); done += some.size()) {
    const auto count = static_cast<int>(std::min(some.size(), batch.snapshots.size() - done));
    std::copy_n(&batch.snapshots[done], count, some.begin());
    queue.for_each(1, count, [=](int, int i) { slots[some[i].row] = some[i].slot; });
  }
  return slots;
}

float softplus(float x) { return sycl::fmax(x, 0.0F) + sycl::log1p(sycl::exp(-sycl::fabs(x))); }

// A sub-group for each head of q, k and v.
void convolve(Queue& queue, const Mixing& work) {
  const int heads = 2 * work.args.shape.key_heads + work.args.shape.value_heads;
  queue.for_each_sub_group(work.batch.shape.rows, heads, [=](Thread thread, int row, int index) {
    const GatedDeltaArgs& args = work.args;
    const GatedDeltaShape& shape = args.shape;
    const RowInfo info = work.batch.rows[row];
    if (info.slot == kPaddingSlot) return;
    const int head = index - 2 * shape.key_heads;  // Negative for q and k.
    const int first =
        std::min(index, 2 * shape.key_heads) * shape.key_dim + std::max(head, 0) * shape.value_dim;
    const int end = first + (head < 0 ? shape.key_dim : shape.value_dim);
    const int start = work.batch.seqs[info.seq].start;
    float* y = work.inputs.row<float>(row);
    float squares = 0;
    for (int c = first + thread.lane(); c < end; c += kLanes) {
      float sum = 0;
#pragma unroll
      for (int back = kConvTaps - 1; back >= 0; --back) {
        const int position = info.position - back;
        if (position < 0) continue;
        const uint16_t* x = position < start ? work.window(info.slot, position)
                                             : args.qkv.row<uint16_t>(row - back);
        sum = sycl::fma(args.conv_weight[(c + 1) * kConvTaps - 1 - back], bf16_to_float(x[c]), sum);
      }
      const float value = y[c] = round_to_bf16(silu(sum));
      squares = sycl::fma(value, value, squares);
    }
    if (head < 0) {
      float factor = 1 / sycl::sqrt(thread.sum_lanes(squares) + 1e-6F);
      if (index < shape.key_heads) factor /= sycl::sqrt(static_cast<float>(shape.key_dim));
      for (int c = first + thread.lane(); c < end; c += kLanes) y[c] *= factor;
    } else if (thread.lane() == 0) {
      const float a = bf16_to_float(args.a.row<uint16_t>(row)[head]) + args.dt_bias[head];
      float* gates = work.of_row(row, head).gates;
      gates[0] = sycl::exp(-sycl::exp(args.a_log[head]) * softplus(a));
      gates[1] = sigmoid(bf16_to_float(args.b.row<uint16_t>(row)[head]));
    }
  });
}

// A sub-group's columns of S.
template <int kKeyDim>
class Columns {
 public:
  Columns(Thread thread, DType dtype, int first) : thread_(thread), dtype_(dtype), first_(first) {}

  void load(const std::byte* unit) {
    for_each([&](float& value, int at) {
      value = dtype_ == DType::kF32 ? reinterpret_cast<const float*>(unit)[at]
                                    : widened(reinterpret_cast<const uint16_t*>(unit)[at]);
    });
  }

  void store(std::byte* unit) {
    for_each([&](float value, int at) {
      if (dtype_ == DType::kF32) {
        reinterpret_cast<float*>(unit)[at] = value;
      } else {
        reinterpret_cast<uint16_t*>(unit)[at] = narrowed(value);
      }
    });
  }

  void round() {
    if (dtype_ != DType::kF32)
      for_each([&](float& value, int) { value = widened(narrowed(value)); });
  }

  void apply(const Update& update) {
    const Keys k = thread_.read_striped<kEach>(update.k);
    const float decay = update.gates[0];
    const float beta = update.gates[1];
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
#pragma unroll
      for (float& value : columns_[j]) value *= decay;
      const float u = beta * (update.v[first_ + j] - dot(columns_[j], k));
#pragma unroll
      for (int i = 0; i < kEach; ++i) columns_[j][i] = sycl::fma(k[i], u, columns_[j][i]);
    }
  }

  void read_out(const float* query, float* o) const {
    const Keys q = thread_.read_striped<kEach>(query);
    float own = 0;
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      const float sum = dot(columns_[j], q);
      if (thread_.lane() == j) own = sum;
    }
    if (thread_.lane() < kColumns) o[first_ + thread_.lane()] = own;
  }

 private:
  static constexpr int kEach = kKeyDim / kLanes;
  using Keys = std::array<float, kEach>;

  uint16_t narrowed(float value) const {
    return dtype_ == DType::kF16 ? to_f16(value) : float_to_bf16(value);
  }
  float widened(uint16_t bits) const {
    return dtype_ == DType::kF16 ? from_f16(bits) : bf16_to_float(bits);
  }

  template <typename Body>
  void for_each(const Body& body) {
#pragma unroll
    for (int i = 0; i < kColumns * kEach; ++i)
      body(columns_[i / kEach][i % kEach], first_ * kKeyDim + i * kLanes + thread_.lane());
  }

  float dot(const Keys& a, const Keys& b) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) sum = sycl::fma(a[i], b[i], sum);
    return thread_.sum_lanes(sum);
  }

  Thread thread_;
  DType dtype_;
  int first_;
  std::array<Keys, kColumns> columns_{};
};

template <int kKeyDim>
void recur(Queue& queue, const Mixing& work) {
  const int dim = work.args.shape.value_dim;
  const int shares = work.outputs.cols / kColumns;
  queue.for_each_sub_group(work.batch.shape.seqs, shares, [=](Thread thread, int index, int share) {
    const SeqInfo seq = work.batch.seqs[index];
    if (seq.slot == kPaddingSlot) return;
    const int head = share * kColumns / dim;
    const auto unit = [&](int slot) {
      return work.batch.slots.unit(work.args.matrices, slot, head);
    };
    const bool generating = index < work.batch.shape.generating_seqs;
    Columns<kKeyDim> columns(thread, work.args.shape.state_dtype, share * kColumns % dim);
    if (seq.start > 0) columns.load(unit(seq.slot));
    for (int i = -seq.recalled; i < seq.rows; ++i) {
      const int row = seq.first_row + i;
      columns.apply(work.update(seq, head, i));
      if (i >= 0)
        columns.read_out(work.query(row, head), work.outputs.row<float>(row) + head * dim);
      const bool ends_page = (seq.start + i + 1) % kPageTokens == 0;
      if (generating || ends_page) columns.round();
      if (i + 1 == seq.rows - seq.drafts) columns.store(unit(seq.slot));
      if (!generating && ends_page && work.snapshot_after(row) != kNoSnapshot)
        columns.store(unit(work.snapshot_after(row)));
    }
  });
}

// The head's share of a row's channels, for its own window and for a snapshot's.
void keep_window(Thread thread, const Mixing& work, const SeqInfo& seq, int row, int head) {
  const GatedDeltaShape& shape = work.args.shape;
  const auto keep = [&](int slot, int kept) {
    uint16_t* to = work.window(slot, seq.start + kept - seq.first_row);
    for (int c = head * kLanes + thread.lane(); c < shape.channels();
         c += shape.value_heads * kLanes)
      to[c] = work.args.qkv.row<uint16_t>(kept)[c];
  };
  if (row + work.window_entries >= seq.first_row + seq.rows) keep(seq.slot, row);
  const int32_t snapshot = work.snapshot_after(row);
  for (int back = 0; snapshot != kNoSnapshot && back < work.window_entries; ++back)
    keep(snapshot, row - back);
}

// Recalled drafts that are still drafts move to the front, so they go first to last.
void log_drafts(Thread thread, const Mixing& work, const SeqInfo& seq, int head) {
  const auto copy = [&](float* to, const float* from, int count) {
    for (int i = thread.lane(); i < count; i += kLanes) to[i] = from[i];
  };
  for (int draft = 0; draft < seq.drafts; ++draft) {
    const Update from = work.update(seq, head, seq.rows - seq.drafts + draft);
    const Update to = work.logged(seq.slot, head, draft);
    copy(to.k, from.k, work.args.shape.key_dim);
    copy(to.v, from.v, work.args.shape.value_dim);
    copy(to.gates, from.gates, 2);
  }
}

void finish(Queue& queue, const Mixing& work) {
  const int heads = work.args.shape.value_heads;
  queue.for_each_sub_group(work.batch.shape.rows, heads, [=](Thread thread, int row, int head) {
    const GatedDeltaArgs& args = work.args;
    const int dim = args.shape.value_dim;
    const RowInfo info = work.batch.rows[row];
    uint16_t* out = args.out.row<uint16_t>(row) + head * dim;
    if (info.slot == kPaddingSlot) {
      for (int j = thread.lane(); j < dim; j += kLanes) out[j] = 0;
      return;
    }
    const float* o = work.outputs.row<float>(row) + head * dim;
    const uint16_t* z = args.z.row<uint16_t>(row) + head * dim;
    float squares = 0;
    for (int j = thread.lane(); j < dim; j += kLanes) squares = sycl::fma(o[j], o[j], squares);
    const float factor = inverse_rms(thread.sum_lanes(squares), dim, args.norm.epsilon);
    for (int j = thread.lane(); j < dim; j += kLanes)
      out[j] = float_to_bf16(o[j] * factor * args.norm.weight[j] * silu(bf16_to_float(z[j])));

    const SeqInfo seq = work.batch.seqs[info.seq];
    keep_window(thread, work, seq, row, head);
    if (row == seq.first_row) log_drafts(thread, work, seq, head);
  });
}

}  // namespace

void gated_delta(Queue& queue, const GatedDeltaArgs& args) {
  const GatedDeltaShape& shape = args.shape;
  if ((shape.key_dim != 64 && shape.key_dim != 128) || shape.value_dim % kLanes != 0) {
    throw ConfigError(
        str("--device xpu has no Gated DeltaNet for keys of {} and values of {}, only "
            "for keys of 64 or 128 and multiples of {}. Use --device cpu.",
            shape.key_dim, shape.value_dim, kLanes));
  }
  const int rows = args.batch->shape.rows;
  auto scope = queue.scratch().scope();
  const Mixing work{*args.batch,
                    args,
                    shape.window_entries(),
                    scope.take(rows, shape.channels() + 2 * shape.value_heads, DType::kF32),
                    scope.take(rows, shape.value_heads * shape.value_dim, DType::kF32),
                    list_snapshots(queue, scope, *args.batch)};
  convolve(queue, work);
  shape.key_dim == 64 ? recur<64>(queue, work) : recur<128>(queue, work);
  finish(queue, work);
}

}  // namespace plait::xpu
