// Layout    A page holds each KV head's values and then its keys, both as panels (kernels.h), so
//           the two products of attention run on the kernel of the linear layers. An FP8 page
//           is widened for the task that reads it, and its scales go to the softmax and the output.
// Work      A prompt task is a few rows of one KV head, over all their pages. A generating row is
//           split further, into segments of pages, so that one long sequence can fill every core.
// Order     An online softmax, a page at a time. Segments depend on the row's position alone, and
//           merge in order.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <string>

#include "backends/cpu/ops.h"
#include "backends/cpu/tiles.h"

namespace plait::cpu {
namespace {

constexpr int kPromptQueries = 4 * kMaxTileRows;  // That a task aims for.
constexpr int kMaxSegments = 16;
constexpr int kMinSegmentPages = 4;
constexpr int kGeneratingWave = 32;  // The rows whose segments are held at once.

int pages_to(int position) { return position / kPageTokens + 1; }

// The pages that a generating row sees.
struct Segments {
  int first_page;
  int end_page;

  int pages_each() const {
    return std::max(kMinSegmentPages, ceil_div(end_page - first_page, kMaxSegments));
  }
  int count() const { return ceil_div(end_page - first_page, pages_each()); }
};

// One KV head's part of a page, of BF16 or E4M3 elements.
template <typename Element>
struct PageOf {
  Element* data;
  int dim;

  // A panel of outputs from `first` on, with a token for each input. The last may be narrow, and
  // reading past it is harmless because the keys follow.
  Element* values(int first) const { return data + first * kPageTokens; }
  int value_width(int first) const { return std::min(kPanelWidth, dim - first); }
  // A panel of tokens from `first` on.
  Element* keys(int first) const { return data + (kPageTokens + first) * dim; }

  // `key` and `value` give the element for each dimension.
  template <typename Elements>
  void store(int token, const Elements& key, const Elements& value) const {
    Element* panel = keys(token - token % kPanelWidth);
    for (int i = 0; i < dim; ++i) panel[panel_index(token % kPanelWidth, i)] = key[i];
    for (int first = 0; first < dim; first += kPanelWidth) {
      const int width = value_width(first);
      for (int n = 0; n < width; ++n)
        values(first)[panel_index(n, token, width)] = value[first + n];
    }
  }
};

using HeadPage = PageOf<uint16_t>;

// A head of BF16, as an FP8 cache holds it.
struct Narrowed {
  const uint16_t* head;
  float factor;

  uint8_t operator[](int i) const { return float_to_e4m3(bf16_to_float(head[i]) * factor); }
};

// The queries of one KV head in consecutive rows, which are of one sequence and one page. Query i
// is head i % group of row i / group.
struct Queries {
  int first_row;
  int rows;
  int kv_head;
  RunningSoftmax* softmax;  // [queries]
  float* sums;              // [queries, head_dim], to be divided by the softmax's total.
};

class Attention {
 public:
  Attention(const Context& context, Scratch::Scope& scope, const AttentionArgs& args)
      : context_(context),
        kernels_(context.kernels),
        args_(args),
        batch_(*args.batch),
        fp8_(args.shape.cache_dtype == DType::kF8E4M3),
        kv_heads_(args.shape.kv_heads),
        group_(args.shape.heads / kv_heads_),
        dim_(args.shape.head_dim),
        q_stride_(args.shape.gated ? 2 * dim_ : dim_),
        task_rows_(
            static_cast<int>(std::bit_floor<unsigned>(std::max(kPromptQueries / group_, 1)))),
        task_queries_(task_rows_ * group_),
        q_(scope.take(batch_.shape.rows, args.shape.heads * dim_)),
        floats_(context, scope, dim_ + 2 * args.rope.pairs),
        key_(context, scope, dim_),
        widened_(context, scope, fp8_ ? 2 * kPageTokens * dim_ : 0),
        tiles_(kernels_.vectors, scope, context.pool.threads() * task_queries_, dim_),
        softmax_(context, scope, task_queries_),
        sums_(context, scope, task_queries_ * dim_) {
    const size_t queries =
        size_t{kMaxSegments} * std::min(batch_.shape.rows, kGeneratingWave) * args.shape.heads;
    segment_softmax_ = scope.take_array<RunningSoftmax>(queries);
    segment_sums_ = scope.take_array<float>(queries * dim_);
  }

  void run() const {
    context_.for_runs(batch_.shape.rows, kRowsPerTask, [&](int first, int end, int thread) {
      for (int row = first; row < end; ++row) prepare(row, thread);
    });
    if (args_.q.empty()) return;
    for (int row = 0; row < batch_.shape.generating_rows; row += kGeneratingWave) {
      run_generating(row, std::min(kGeneratingWave, batch_.shape.generating_rows - row));
    }
    for (const SeqInfo& prompt : batch_.prompts) run_prompt(prompt);
  }

 private:
  template <typename Element>
  PageOf<Element> page(int slot, int index, int kv_head) const {
    auto* data = reinterpret_cast<Element*>(batch_.slots.page(args_.cache, slot, index));
    return {data + kv_head * 2 * kPageTokens * dim_, dim_};
  }

  HeadPage page_to_read(int slot, int index, int kv_head, int thread) const {
    if (!fp8_) return page<uint16_t>(slot, index, kv_head);
    kernels_.widen_page(page<uint8_t>(slot, index, kv_head).data, 2 * kPageTokens * dim_,
                        widened_[thread]);
    return {widened_[thread], dim_};
  }

  float key_scale(int kv_head) const {
    return fp8_ && args_.cache_scales != nullptr ? args_.cache_scales[kv_head] : 1;
  }
  float value_scale(int kv_head) const { return key_scale(kv_heads_ + kv_head); }

  // Rotates a row's queries into `q_`, and stores its keys and values.
  void prepare(int row, int thread) const {
    const RowInfo& info = batch_.rows[row];
    if (info.slot == kPaddingSlot) return;
    const Rope& rope = args_.rope;
    float* head = floats_[thread];
    float* cos = head + dim_;
    float* sin = cos + rope.pairs;
    for (int i = 0; i < rope.pairs; ++i) {
      const float angle = static_cast<float>(info.position) * rope.frequencies[i];
      cos[i] = std::cos(angle) * rope.magnitude;
      sin[i] = std::sin(angle) * rope.magnitude;
    }
    const auto rotate = [&](const uint16_t* x, Norm norm, uint16_t* out) {
      kernels_.widen(x, dim_, head);
      kernels_.norm_rope(head, dim_, norm, cos, sin, rope.pairs);
      kernels_.narrow(head, dim_, 1, nullptr, out);
    };
    for (int h = 0; h < args_.shape.heads && !args_.q.empty(); ++h) {
      rotate(args_.q.row<uint16_t>(row) + h * q_stride_, args_.q_norm,
             q_.row<uint16_t>(row) + h * dim_);
    }
    for (int h = 0; h < kv_heads_; ++h) {
      rotate(args_.k.row<uint16_t>(row) + h * dim_, args_.k_norm, key_[thread]);
      const uint16_t* key = key_[thread];
      const uint16_t* value = args_.v.row<uint16_t>(row) + h * dim_;
      const int index = info.position / kPageTokens;
      const int token = info.position % kPageTokens;
      if (fp8_) {
        page<uint8_t>(info.slot, index, h)
            .store(token, Narrowed{key, 1 / key_scale(h)}, Narrowed{value, 1 / value_scale(h)});
      } else {
        page<uint16_t>(info.slot, index, h).store(token, key, value);
      }
    }
  }

  void run_prompt(const SeqInfo& prompt) const {
    const int blocks = ceil_div(prompt.rows, task_rows_);
    context_.pool.run(blocks * kv_heads_, [&](int task, int thread) {
      const int first = (blocks - 1 - task % blocks) * task_rows_;  // The longest first.
      const Queries queries{prompt.first_row + first, std::min(task_rows_, prompt.rows - first),
                            task / blocks, softmax_[thread], sums_[thread]};
      attend(queries, 0, pages_to(prompt.start + first), thread);
      finish(queries);
    });
  }

  void run_generating(int first_row, int rows) const {
    // `unit` numbers the wave's pairs of a row and a KV head.
    const auto segment = [&](int unit, int index) {
      const int query = (unit * kMaxSegments + index) * group_;
      return Queries{first_row + unit / kv_heads_, 1, unit % kv_heads_, segment_softmax_ + query,
                     segment_sums_ + int64_t{query} * dim_};
    };
    const auto segments = [&](int row) {
      const RowInfo& info = batch_.rows[row];
      if (info.slot == kPaddingSlot) return Segments{};
      return Segments{args_.mask.first_seen(info.position) / kPageTokens,
                      pages_to(args_.mask.last_seen(info, batch_.seqs))};
    };
    int most = 0;
    for (int r = 0; r < rows; ++r) most = std::max(most, segments(first_row + r).count());
    context_.pool.run(rows * kv_heads_ * most, [&](int task, int thread) {
      const int index = task % most;
      const Queries queries = segment(task / most, index);
      const Segments all = segments(queries.first_row);
      if (index >= all.count()) return;
      const int first = all.first_page + index * all.pages_each();
      attend(queries, first, std::min(first + all.pages_each(), all.end_page), thread);
    });
    context_.for_runs(rows * kv_heads_, kRowsPerTask, [&](int first, int end, int /*thread*/) {
      for (int unit = first; unit < end; ++unit) {
        const Queries whole = segment(unit, 0);
        const int count = segments(whole.first_row).count();
        for (int index = 1; index < count; ++index) merge(whole, segment(unit, index));
        finish(whole);
      }
    });
  }

  void attend(const Queries& queries, int first_page, int end_page, int thread) const {
    const int count = queries.rows * group_;
    const Tiles tiles = tiles_.row_range(thread * task_queries_, count);
    for (int i = 0; i < count; ++i) {
      tiles.set_row(i,
                    q_.row<uint16_t>(queries.first_row + i / group_) + head_of(queries, i) * dim_);
    }
    std::fill_n(queries.softmax, count, RunningSoftmax{-INFINITY, 0});
    std::fill_n(queries.sums, count * dim_, 0.0F);
    const RowInfo& info = batch_.rows[queries.first_row];
    for (int index = first_page; index < end_page; ++index) {
      const HeadPage head_page = page_to_read(info.slot, index, queries.kv_head, thread);
      for (int first = 0; first < count; first += kernels_.tile_rows) {
        attend_page(queries, first, tiles.tile(first), head_page,
                    args_.mask.last_seen(info, batch_.seqs) - index * kPageTokens,
                    args_.mask.first_seen(info.position) - index * kPageTokens);
      }
    }
  }

  // For the queries from `first` on. The first row sees up to `offset` tokens after the page's
  // start, and none sees the first `hidden`.
  void attend_page(const Queries& queries, int first, const Tiles::Tile& tile, const HeadPage& page,
                   int offset, int hidden) const {
    alignas(64) std::array<float, kMaxTileRows * kPanelWidth> sums;
    alignas(64) std::array<std::array<float, kPageTokens>, kMaxTileRows> scores;
    for (int token = 0; token < kPageTokens && token < offset + queries.rows;
         token += kPanelWidth) {
      kernels_.product(tile.data, tile.rows, page.keys(token), kPanelWidth, dim_, sums.data());
      for (int r = 0; r < tile.rows; ++r) {
        std::copy_n(&sums[r * kPanelWidth], kPanelWidth, &scores[r][token]);
      }
    }

    // In the rows' own page, what follows each may be NaN, which even a zero weight would spread.
    const bool own_page = offset < kPageTokens;
    const auto visible = [&](int r) {
      return own_page ? offset + (first + r) / group_ + 1 : kPageTokens;
    };
    alignas(64) std::array<std::array<uint16_t, kPageTokens>, kMaxTileRows> weights;
    alignas(64) std::array<std::byte, sizeof(float) * kMaxTileRows * kPageTokens> weight_tile;
    std::array<float, kMaxTileRows> keep;
    const float scale = args_.scale * key_scale(queries.kv_head);
    for (int r = 0; r < tile.rows; ++r) {
      std::fill_n(scores[r].begin(), hidden, -INFINITY);
      keep[r] = kernels_.softmax_page(scores[r].data(), visible(r), scale,
                                      queries.softmax[first + r], weights[r].data());
      kernels_.pack_row(weights[r].data(), kPageTokens, weight_tile.data(), tile.rows, r);
    }

    for (int n = 0; n < dim_; n += kPanelWidth) {
      const int width = page.value_width(n);
      if (!own_page) {
        kernels_.product(weight_tile.data(), tile.rows, page.values(n), width, kPageTokens,
                         sums.data());
      }
      for (int r = 0; r < tile.rows; ++r) {
        float* row = &sums[r * kPanelWidth];
        if (own_page) {
          kernels_.ragged_product(weights[r].data(), page.values(n), width, visible(r), row);
        }
        kernels_.blend(queries.sums + (first + r) * dim_ + n, keep[r], row, 1, width);
      }
    }
  }

  void merge(const Queries& whole, const Queries& part) const {
    for (int i = 0; i < group_; ++i) {
      const float peak = std::max(whole.softmax[i].peak, part.softmax[i].peak);
      const float keep = std::exp(whole.softmax[i].peak - peak);
      const float scale = std::exp(part.softmax[i].peak - peak);
      whole.softmax[i] = {peak, whole.softmax[i].total * keep + part.softmax[i].total * scale};
      kernels_.blend(whole.sums + i * dim_, keep, part.sums + i * dim_, scale, dim_);
    }
  }

  void finish(const Queries& queries) const {
    for (int i = 0; i < queries.rows * group_; ++i) {
      const int row = queries.first_row + i / group_;
      const int head = head_of(queries, i);
      uint16_t* out = args_.out.row<uint16_t>(row) + head * dim_;
      if (batch_.rows[row].slot == kPaddingSlot) {
        std::fill_n(out, dim_, 0);
        continue;
      }
      const uint16_t* gate =
          args_.shape.gated ? args_.q.row<uint16_t>(row) + head * q_stride_ + dim_ : nullptr;
      kernels_.narrow(queries.sums + i * dim_, dim_,
                      value_scale(queries.kv_head) / queries.softmax[i].total, gate, out);
    }
  }

  int head_of(const Queries& queries, int i) const { return queries.kv_head * group_ + i % group_; }

  const Context& context_;
  const Kernels& kernels_;
  const AttentionArgs& args_;
  const Batch& batch_;
  bool fp8_;
  int kv_heads_;
  int group_;  // Query heads to a KV head.
  int dim_;
  int q_stride_;   // From one head of the input to the next.
  int task_rows_;  // Of a prompt. A power of two, so that no task crosses a page.
  int task_queries_;
  Tensor q_;
  PerThread<float> floats_;
  PerThread<uint16_t> key_;
  PerThread<uint16_t> widened_;
  Tiles tiles_;  // A range for each thread.
  PerThread<RunningSoftmax> softmax_;
  PerThread<float> sums_;
  RunningSoftmax* segment_softmax_;
  float* segment_sums_;
};

}  // namespace

void attention(const Context& context, const AttentionArgs& args) {
  if (args.shape.head_dim % kTileStep != 0) {
    throw ConfigError(
        "Attention on the CPU needs a head size that is a multiple of 8, and this "
        "model's is " +
        std::to_string(args.shape.head_dim) + ". Use another model.");
  }
  auto scope = context.scratch.scope();
  const Attention op(context, scope, args);
  if (!context.scratch.measuring()) op.run();
}

}  // namespace plait::cpu
