// Steps 4 and 5 of ops/attention.h, for either kind of engine.
//
// Pages  For each KV head, the keys as 4 panels of 16 positions, then the values as panels of 16
//        dimensions (products/panels.h). So both are right operands as they lie, and a lane's score
//        becomes its part of the next left operand without moving.
// Work   A work-group takes 8 queries of one KV head through some pages, with a sub-group for each
//        64 dimensions. They share out a page's scores, and meet once a page in local memory.
// Order  A prompt's row takes its pages first to last. A generating row's are cut into segments,
//        by its own position alone, which are merged in order.
#pragma once

#include "backends/xpu/sycl/products/panels.h"
#include "backends/xpu/sycl/queue.h"

namespace plait::xpu {

inline constexpr int kQueries = 8;
inline constexpr int kOwnDims = 64;
inline constexpr int kMostDims = 256;
inline constexpr int kMostSegments = 64;

// The pages that a generating row sees.
struct Segments {
  Segments(int first_position, int last_position)
      : first(first_position / kPageTokens),
        end(last_position / kPageTokens + 1),
        pages(ceil_div(end - first, kMostSegments)) {}

  int count() const { return ceil_div(end - first, pages); }

  int first;
  int end;
  int pages;  // Of each.
};

struct Attending {
  Batch batch;
  AttentionArgs args;
  Tensor queries;  // After step 2.
  // With `parts`, so many generating rows. Otherwise all prompts.
  int first_row = 0;
  int rows = 0;
  int segments = 1;        // That there is room for.
  float* parts = nullptr;  // For each row, head and segment: the sums, their peak and their mass.

  int group() const { return args.shape.heads / args.shape.kv_heads; }
  bool fp8() const { return args.shape.cache_dtype == DType::kF8E4M3; }

  // Of keys for 0, and of values for 1.
  float cache_scale(int kind, int kv_head) const {
    return fp8() && args.cache_scales != nullptr
               ? args.cache_scales[kind * args.shape.kv_heads + kv_head]
               : 1;
  }
  std::byte* cached(int kind, int kv_head, int slot, int page) const {
    return batch.slots.page(args.cache, slot, page) +
           (2 * kv_head + kind) * kPageTokens * args.shape.head_dim * (fp8() ? 1 : 2);
  }

  float* part(int row, int head, int segment) const {
    const int64_t index = (int64_t{row - first_row} * args.shape.heads + head) * segments + segment;
    return parts + index * part_floats();
  }
  int part_floats() const { return args.shape.head_dim + kLanes; }

  void write(int row, int head, int i, float sum, float mass) const {
    const int dim = args.shape.head_dim;
    float value = sum / mass * cache_scale(1, head / group());
    if (args.shape.gated)
      value *= sigmoid(bf16_to_float(args.q.row<uint16_t>(row)[(2 * head + 1) * dim + i]));
    args.out.row<uint16_t>(row)[head * dim + i] = float_to_bf16(value);
  }

  // A KV head's queries are counted head by head and then row by row, from `row`.
  struct Tile {
    int row;
    int first;
    int count;
  };

  // Each prompt starts a tile, so each is given one more than its queries fill.
  int tiles() const {
    if (parts != nullptr) return rows * ceil_div(group(), kQueries);
    return rows * group() / kQueries + batch.shape.seqs - batch.shape.generating_seqs;
  }

  Tile tile(int index) const {
    if (parts != nullptr) {
      const int each = ceil_div(group(), kQueries);
      const int first = index % each * kQueries;
      return {first_row + index / each, first, std::min(+kQueries, group() - first)};
    }
    const SeqInfo* prompts = batch.seqs + batch.shape.generating_seqs;
    const auto first_tile = [&](int i) {
      return (prompts[i].first_row - first_row) * group() / kQueries + i;
    };
    const int prompt = last_where(batch.shape.seqs - batch.shape.generating_seqs,
                                  [&](int i) { return first_tile(i) <= index; });
    const int first = (index - first_tile(prompt)) * kQueries;
    return {prompts[prompt].first_row, first,
            std::min(+kQueries, prompts[prompt].rows * group() - first)};
  }
};

void attend_on_matrix_engines(Queue& queue, const Attending& work);

// One sub-group's running softmax, for its 64 dimensions of a tile.
template <typename Engine, Elements kElements>
class TileAttention {
 public:
  static constexpr int kPanels = 4;  // Of a page's keys, and of a sub-group's values.
  using Scores = Sums<float, kPageTokens, kQueries>;
  using Results = std::array<Sums<float, kLanes, kPanels + 2>, kQueries>;

  TileAttention(Thread thread, const Attending& work, const Attending::Tile& tile)
      : thread_(thread), work_(work), tile_(tile) {
    const RowInfo info = work.batch.rows[row(0)];
    slot_ = info.slot;
    first_ = work.args.mask.first_seen(info.position);
    const int last = work.args.mask.last_seen(info, work.batch.seqs);
#pragma unroll
    for (int i = 0; i < kQueries; ++i) {
      lasts_[i] = last + row(i) - row(0);
      queries_[i] = work.queries.row<uint16_t>(row(i)) + head(i) * work.args.shape.head_dim;
      peaks_[i] = -INFINITY;
    }
  }

  Segments pages() const { return {first_, lasts_.back()}; }

  // Its share of them.
  void score(int page, Scores& scores) const {
    const int dim = work_.args.shape.head_dim;
    const float scale = work_.args.scale * work_.cache_scale(0, thread_.y());
    for (int panel = thread_.sub_group(); panel < kPanels; panel += thread_.sub_groups()) {
      const uint32_t* keys = cached(0, page) + panel * kLanes * dim / kPerWord;
      Sums<float, kQueries, 1> sums{};
#pragma unroll 1
      for (int step = 0; step < dim / kStep; ++step) {
        std::array<Left<kQueries>, 2> left;
#pragma unroll
        for (int i = 0; i < kQueries; ++i) {
          const auto halves = thread_.read_striped<2>(queries_[i] + step * kStep);
          left[0][i] = halves[0];
          left[1][i] = halves[1];
        }
        const std::array right = read_step<kElements>(thread_, keys, step);
        Engine::multiply(thread_, left[0], std::array<Right, 1>{right[0]}, sums);
        Engine::multiply(thread_, left[1], std::array<Right, 1>{right[1]}, sums);
      }
      const int place = panel * kLanes + thread_.lane();
      const int position = page * kPageTokens + place;
#pragma unroll
      for (int i = 0; i < kQueries; ++i)
        scores[i][place] =
            position >= first_ && position <= lasts_[i] ? sums[0][i] * scale : -INFINITY;
    }
  }

  void add(int page, const Scores& scores) {
    raise_peaks(scores);
    const uint32_t* values = cached(1, page) + thread_.sub_group() * kPanels * kValuePanelWords;
#pragma unroll 1
    for (int step = 0; step < kPageTokens / kStep; ++step) {
      std::array<Left<kQueries>, 2> left;
#pragma unroll
      for (int i = 0; i < 2 * kQueries; ++i) {
        const float score = scores[i / 2][step * kStep + i % 2 * kLanes + thread_.lane()];
        left[i % 2][i / 2] = float_to_bf16(sycl::exp(score - peaks_[i / 2]));
        masses_[i / 2] += bf16_to_float(left[i % 2][i / 2]);
      }
      const int position = page * kPageTokens + step * kStep;
      std::array<std::array<Right, kPanels>, 2> right;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const std::array halves =
            read_step<kElements>(thread_, values + panel * kValuePanelWords, step);
        right[0][panel] = halves[0];
        right[1][panel] = halves[1];
      }
      add_values(position, left[0], right[0]);
      add_values(position + kLanes, left[1], right[1]);
    }
  }

  // Through local memory, since registers cannot be indexed and the ending is long.
  void finish(Results& results) const {
#pragma unroll
    for (int i = 0; i < kQueries; ++i) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        results[i][panel][thread_.lane()] = sums_[panel][i];
      results[i][kPanels][thread_.lane()] = peaks_[i];
      results[i][kPanels + 1][thread_.lane()] = masses_[i];
    }
    for (int i = 0; i < tile_.count; ++i) {
      const auto result = [&](int index) { return results[i][index][thread_.lane()]; };
      const int first = thread_.sub_group() * kOwnDims + thread_.lane();
      const float mass = thread_.sum_lanes(result(kPanels + 1));
      if (work_.parts == nullptr) {
        for (int panel = 0; panel < kPanels; ++panel)
          work_.write(row(i), head(i), first + panel * kLanes, result(panel), mass);
        continue;
      }
      float* part = work_.part(row(i), head(i), thread_.z());
      for (int panel = 0; panel < kPanels; ++panel) part[first + panel * kLanes] = result(panel);
      if (first < 2) part[work_.args.shape.head_dim + first] = first == 0 ? result(kPanels) : mass;
    }
  }

 private:
  static constexpr int kPerWord = elements_per_word(kElements);
  static constexpr int kValuePanelWords = kLanes * kPageTokens / kPerWord;

  // A tile that is not full repeats its last query.
  int query(int i) const { return tile_.first + std::min(i, tile_.count - 1); }
  int row(int i) const { return tile_.row + query(i) / work_.group(); }
  int head(int i) const { return thread_.y() * work_.group() + query(i) % work_.group(); }

  const uint32_t* cached(int kind, int page) const {
    return reinterpret_cast<const uint32_t*>(work_.cached(kind, thread_.y(), slot_, page));
  }

  void raise_peaks(const Scores& scores) {
#pragma unroll
    for (int i = 0; i < kQueries; ++i) {
      float peak = peaks_[i];
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        peak = sycl::fmax(peak, scores[i][panel * kLanes + thread_.lane()]);
      peak = thread_.max_lanes(peak);
      const float shrink = peak == peaks_[i] ? 1 : sycl::exp(peaks_[i] - peak);
      peaks_[i] = peak;
      masses_[i] *= shrink;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) sums_[panel][i] *= shrink;
    }
  }

  // Of 16 positions. What no row has written may be NaN, which a probability of 0 would not cancel.
  void add_values(int first, const Left<kQueries>& left, std::array<Right, kPanels>& right) {
    const auto seen = [&](int position) { return position >= first_ && position <= lasts_.back(); };
#pragma unroll
    for (int word = 0; word < 8; ++word) {
      const uint32_t kept =
          (seen(first + 2 * word) ? 0xffffU : 0) | (seen(first + 2 * word + 1) ? 0xffff0000U : 0);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) right[panel][word] &= kept;
    }
    Engine::multiply(thread_, left, right, sums_);
  }

  Thread thread_;
  const Attending& work_;
  Attending::Tile tile_;
  int slot_;
  int first_;
  std::array<int, kQueries> lasts_;
  std::array<const uint16_t*, kQueries> queries_;
  std::array<float, kQueries> peaks_;
  std::array<float, kQueries> masses_{};  // Each lane's own.
  Sums<float, kQueries, kPanels> sums_{};
};

template <typename Share, typename... Properties>
void launch_tiles(Queue& queue, const Attending& work, Properties... properties) {
  const AttentionShape& shape = work.args.shape;
  const Grid grid{work.tiles(), shape.kv_heads, work.segments};
  const auto kernel = [=](Thread thread) {
    // Two, so that a page's scores can be written while the last one's are still read.
    auto& scores = thread.local<std::array<typename Share::Scores, 2>>();
    auto& results = thread.local<std::array<typename Share::Results, kMostDims / kOwnDims>>();
    const Attending::Tile tile = work.tile(thread.x());
    if (tile.count <= 0 || work.batch.rows[tile.row].slot == kPaddingSlot) return;
    Share share(thread, work, tile);
    const Segments pages = share.pages();
    const int first = pages.first + thread.z() * pages.pages;
    const int end = work.parts != nullptr ? std::min(pages.end, first + pages.pages) : pages.end;
    if (first >= end) return;
    for (int page = first; page < end; ++page) {
      share.score(page, scores[page % 2]);
      thread.barrier();
      share.add(page, scores[page % 2]);
    }
    share.finish(results[thread.sub_group()]);
  };
  queue.launch(grid, shape.head_dim / kOwnDims, kernel, properties...);
}

template <typename Engine, typename... Properties>
void launch_attending(Queue& queue, const Attending& work, Properties... properties) {
  work.fp8() ? launch_tiles<TileAttention<Engine, Elements::kE4M3>>(queue, work, properties...)
             : launch_tiles<TileAttention<Engine, Elements::kBF16>>(queue, work, properties...);
}

}  // namespace plait::xpu
