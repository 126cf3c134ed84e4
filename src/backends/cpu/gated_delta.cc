// Work      A task is one key head of one sequence, with its value heads: the convolution of their
//           channels, the recurrence and the norm, a block of rows at a time.
// Order     Prompt rows use the recurrence too. Without matrix units the chunked form saves no
//           arithmetic, and this way both kinds of row give the same bits.
//           A 16-bit matrix is widened for a block and rounded after it. A step may end after any
//           generated row, so each of those is then a block.
// Drafts    The stored matrix covers what is settled. Drafts go on in the thread's own memory, and
//           their inputs are logged for the pass that recalls them.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <string>
#include <utility>

#include "backends/cpu/ops.h"

namespace plait::cpu {
namespace {

constexpr int kBlockRows = 32;
static_assert(kPageTokens % kBlockRows == 0, "A snapshot is taken at the end of a block.");
static_assert(kMaxDrafts < kBlockRows, "A row and its drafts are one block.");
constexpr int kHistory = kConvTaps - 1;

float softplus(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::fabs(x))); }

// Up to kBlockRows consecutive rows of a sequence.
class Block {
 public:
  Block(const Kernels& kernels, const GatedDeltaArgs& args, const SeqInfo& seq, int first, int rows)
      : kernels_(kernels),
        args_(args),
        shape_(args.shape),
        slot_(seq.slot),
        start_(seq.start + first),
        first_row_(seq.first_row + first),
        rows_(rows),
        recalled_(seq.recalled),
        drafts_(seq.drafts),
        snapshot_(args.batch->snapshot_after(first_row_ + rows_ - 1)) {}

  static size_t floats(const GatedDeltaShape& shape) {
    const size_t matrix = size_t{1} * shape.key_dim * shape.value_dim;
    const size_t widened = shape.drafts > 0                   ? 2 * matrix + shape.value_dim
                           : shape.state_dtype == DType::kF32 ? 0
                                                              : matrix;
    return size_t{kBlockRows} * (2 * shape.key_dim + shape.value_dim) + widened;
  }

  void run(int key_head, float* memory) const {
    const int key_dim = shape_.key_dim;
    float* q = memory;
    float* k = q + kBlockRows * key_dim;
    float* v = k + kBlockRows * key_dim;
    convolve(key_head * key_dim, key_dim, q);
    convolve((shape_.key_heads + key_head) * key_dim, key_dim, k);
    for (int r = 0; r < rows_; ++r) {
      kernels_.unit_norm(q + r * key_dim, key_dim, 1 / std::sqrt(static_cast<float>(key_dim)));
      kernels_.unit_norm(k + r * key_dim, key_dim, 1);
    }
    const int group = shape_.value_heads / shape_.key_heads;
    for (int i = 0; i < group; ++i) run_value_head(key_head * group + i, q, k, v);
  }

 private:
  // Convolves `width` channels, and moves their part of the window on.
  void convolve(int channel, int width, float* out) const {
    const auto entry = [&](int slot, int position) {
      return reinterpret_cast<uint16_t*>(args_.batch->slots.unit(args_.conv_window, slot, 0)) +
             position % shape_.window_entries() * shape_.channels() + channel;
    };
    std::array<const uint16_t*, kHistory + kBlockRows> inputs{};
    for (int back = 1; back <= std::min(kHistory, start_); ++back) {
      inputs[kHistory - back] = entry(slot_, start_ - back);
    }
    for (int r = 0; r < rows_; ++r) {
      inputs[kHistory + r] = args_.qkv.row<uint16_t>(first_row_ + r) + channel;
    }
    kernels_.convolve(inputs.data(), rows_, args_.conv_weight + channel * kConvTaps, width, out);
    for (int r = std::max(rows_ - shape_.window_entries(), 0); r < rows_; ++r) {
      std::copy_n(inputs[kHistory + r], width, entry(slot_, start_ + r));
      if (snapshot_ == kNoSnapshot) continue;
      std::copy_n(inputs[kHistory + r], width, entry(snapshot_, start_ + r));
    }
  }

  void run_value_head(int head, const float* q, const float* k, float* v) const {
    const int dim = shape_.value_dim;
    convolve(2 * shape_.key_heads * shape_.key_dim + head * dim, dim, v);
    std::array<float, kBlockRows> decay;
    std::array<float, kBlockRows> beta;
    const float rate = std::exp(args_.a_log[head]);
    for (int r = 0; r < rows_; ++r) {
      const float a = bf16_to_float(args_.a.row<uint16_t>(first_row_ + r)[head]);
      const float b = bf16_to_float(args_.b.row<uint16_t>(first_row_ + r)[head]);
      decay[r] = std::exp(-rate * softplus(a + args_.dt_bias[head]));
      beta[r] = 1 / (1 + std::exp(-b));
    }
    std::byte* unit = args_.batch->slots.unit(args_.matrices, slot_, head);
    const DType dtype = shape_.state_dtype;
    const int elements = shape_.key_dim * dim;
    auto* narrow = dtype == DType::kF32 ? nullptr : reinterpret_cast<uint16_t*>(unit);
    float* state = narrow != nullptr ? v + kBlockRows * dim : reinterpret_cast<float*>(unit);
    const DeltaRows rows{rows_, shape_.key_dim, dim, q, k, decay.data(), beta.data(), v, state};
    if (start_ == 0) {
      std::fill_n(state, elements, 0.0F);
    } else if (narrow != nullptr) {
      kernels_.widen_state(narrow, dtype, elements, state);
    }
    if (recalled_ + drafts_ > 0) {
      advance_with_drafts(rows, unit, v + kBlockRows * dim);
    } else {
      kernels_.delta_rule(rows);
      if (narrow != nullptr) kernels_.narrow_state(state, dtype, elements, narrow);
    }
    if (snapshot_ != kNoSnapshot) {
      std::memcpy(args_.batch->slots.unit(args_.matrices, snapshot_, head), unit,
                  size_of(dtype) * elements);
    }
    for (int r = 0; r < rows_; ++r) {
      kernels_.gated_norm(v + r * dim, args_.z.row<uint16_t>(first_row_ + r) + head * dim, dim,
                          args_.norm, args_.out.row<uint16_t>(first_row_ + r) + head * dim);
    }
  }

  // A position at a time, from the first that is recalled. An entry of the log is k, v, the decay
  // and β. `spare` is room for two matrices and a row of v.
  void advance_with_drafts(const DeltaRows& rows, std::byte* unit, float* spare) const {
    const int keys = shape_.key_dim;
    const int values = shape_.value_dim;
    const int elements = keys * values;
    const DType dtype = shape_.state_dtype;
    const auto entry = [&](int index) {
      return reinterpret_cast<float*>(unit + size_of(dtype) * elements) +
             index * (keys + values + 2);
    };
    const int settled = rows_ - drafts_;  // Like i, it counts from the first row.
    auto* narrow = reinterpret_cast<uint16_t*>(unit);
    float* state = rows.state;
    for (int i = -recalled_; i < rows_; ++i) {
      if (i == settled) {
        if (state != spare) std::copy_n(std::exchange(state, spare), elements, spare);
        narrow = reinterpret_cast<uint16_t*>(spare + elements);
      }
      const float* logged = i < 0 ? entry(i + recalled_) : nullptr;
      const float* k = i < 0 ? logged : rows.k + i * keys;
      float* v = i < 0 ? spare + 2 * elements : rows.v + i * values;
      if (i < 0) std::copy_n(logged + keys, values, v);
      const float decay = i < 0 ? logged[keys + values] : rows.decay[i];
      const float beta = i < 0 ? logged[keys + values + 1] : rows.beta[i];
      if (float* to = entry(std::max(i - settled, 0)); i >= settled && to != logged) {
        to = std::copy_n(v, values, std::copy_n(k, keys, to));
        to[0] = decay;
        to[1] = beta;
      }
      kernels_.delta_rule(
          {1, keys, values, i < 0 ? k : rows.q + i * keys, k, &decay, &beta, v, state});
      if (dtype == DType::kF32) continue;
      kernels_.narrow_state(state, dtype, elements, narrow);
      kernels_.widen_state(narrow, dtype, elements, state);
    }
  }

  const Kernels& kernels_;
  const GatedDeltaArgs& args_;
  const GatedDeltaShape& shape_;
  int slot_;
  int start_;
  int first_row_;
  int rows_;
  int recalled_;
  int drafts_;
  int snapshot_;
};

}  // namespace

void gated_delta(const Context& context, const GatedDeltaArgs& args) {
  const GatedDeltaShape& shape = args.shape;
  if (shape.value_dim % 8 != 0) {
    throw ConfigError(
        "Gated DeltaNet on the CPU needs a value head size that is a multiple of 8, "
        "and this model's is " +
        std::to_string(shape.value_dim) + ". Use another model.");
  }
  auto scope = context.scratch.scope();
  const PerThread<float> memory(context, scope, Block::floats(shape));
  if (context.scratch.measuring()) return;
  const int seqs = args.batch->shape.seqs;
  context.pool.run(seqs * shape.key_heads, [&](int task, int thread) {
    const SeqInfo& seq = args.batch->seqs[seqs - 1 - task / shape.key_heads];  // Prompts first.
    const int key_head = task % shape.key_heads;
    if (seq.slot == kPaddingSlot) {
      if (key_head == 0) std::fill_n(args.out.row<uint16_t>(seq.first_row), args.out.cols, 0);
      return;
    }
    const bool generating = seq.first_row < args.batch->shape.generating_rows;
    const int most =
        generating && seq.drafts == 0 && shape.state_dtype != DType::kF32 ? 1 : kBlockRows;
    for (int first = 0; first < seq.rows; first += most) {
      Block(context.kernels, args, seq, first, std::min(most, seq.rows - first))
          .run(key_head, memory[thread]);
    }
  });
}

}  // namespace plait::cpu
