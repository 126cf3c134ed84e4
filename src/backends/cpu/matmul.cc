// Work      A task is a block of rows by a run of panels. The panels stay in the L2 cache while the
//           tiles pass, and each tile meets a panel over its whole depth, with sums in registers.
//           A packed panel is expanded a slice at a time into the L1 cache, for many tiles at once.
// Order     That of kernels.h; FP8 blocks are scaled and added from first to last. How the work is
//           split changes no bit.
#include "backends/cpu/matmul.h"

#include <algorithm>
#include <array>

#include "backends/cpu/panels.h"

namespace plait::cpu {
namespace {

constexpr int kMaxTaskRows = 576;
constexpr int kTasksPerThread = 8;  // At least, so that threads finish together.
constexpr int kTilesPerExpansion = 16;

void prefetch(const void* data, int bytes) {
  for (int i = 0; i < bytes; i += 64) __builtin_prefetch(static_cast<const char*>(data) + i, 0, 2);
}

// Asks for what a kernel would have asked for, had its stream begun before `data`.
void begin_stream(const uint8_t* data) {
  for (int page = kMemoryPageBytes; page < kOpenAheadBytes; page += kMemoryPageBytes) {
    prefetch(data + page, kOpeningBytes);
  }
  prefetch(data, kStreamAheadBytes);
}

class Task {
 public:
  Task(const Kernels& kernels, const Matmul& matmul, int index)
      : kernels_(kernels),
        matmul_(matmul),
        shape_(matmul.projection.weight->shape),
        layout_(kernels, shape_) {
    const int blocks = ceil_div(matmul.x.rows(), matmul.rows_per_task);
    first_row_ = index % blocks * matmul.rows_per_task;
    end_row_ = std::min(first_row_ + matmul.rows_per_task, matmul.x.rows());
    first_panel_ = index / blocks * matmul.panels_per_task;
    end_panel_ = std::min(first_panel_ + matmul.panels_per_task, layout_.panels);
  }

  void run() const {
    alignas(64) std::array<float, kTilesPerExpansion * kMaxMatrixRows * kPanelWidth> sums;
    begin_stream(panel_at(first_panel_).elements);
    const int step = layout_.kernel.rows * (layout_.packed ? kTilesPerExpansion : 1);
    for (int row = first_row_; row < end_row_; row += step) {
      const int rows = std::min(step, end_row_ - row);
      const Tiles::Tile tile = matmul_.x.tile(row);
      for (int index = first_panel_; index < end_panel_; ++index) {
        const Panel panel = panel_at(index);
        if (row == first_row_) prefetch(panel.scales, layout_.row_bytes);
        if (layout_.packed) {
          sum_packed(panel, row, rows, sums.data());
        } else {
          layout_.kernel.product({.tile = tile.data,
                                  .rows = rows,
                                  .panel = panel.elements,
                                  .depth = layout_.depth,
                                  .sums = sums.data(),
                                  .cold = row == first_row_});
        }
        // With one group, the scales of consecutive tiles are consecutive.
        if (panel.scales != nullptr) {
          kernels_.scale_sums(sums.data(), rows, tile.scales, panel.scales, panel.excess);
        }
        finish(sums.data(), row, rows, index);
      }
    }
  }

 private:
  Panel panel_at(int index) const {
    return layout_.panel(*matmul_.projection.weight,
                         int64_t{matmul_.matrix} * layout_.panels + index);
  }

  void sum_packed(const Panel& panel, int row, int rows, float* totals) const {
    const PackedPanel packed{shape_.format,       panel.elements,      panel.groups,
                             shape_.scale_cols(), layout_.group_bytes, shape_.zeros};
    const bool blocks = shape_.format == WeightFormat::kFP8Block;
    const bool in_registers = rows <= kernels_.packed_rows;
    const int slice = blocks ? kScaleBlock : in_registers ? layout_.depth : kernels_.expanded_depth;
    alignas(64) std::array<std::byte, kExpandedBytes> expanded;
    alignas(64) std::array<float, kMaxMatrixRows * kPanelWidth> block_sums;
    if (blocks) std::fill_n(totals, rows * kPanelWidth, 0.0F);
    for (int k = 0; k < layout_.depth; k += slice) {
      const int depth = std::min(slice, layout_.depth - k);
      if (!in_registers) kernels_.expand(packed, k, depth, expanded.data());
      for (int r = 0; r < rows; r += layout_.kernel.rows) {
        const Tiles::Tile tile = matmul_.x.tile(row + r);
        float* sums = blocks ? block_sums.data() : totals + r * kPanelWidth;
        if (in_registers) {
          kernels_.packed_product(packed, k, depth, tile.from(k), tile.rows, sums);
        } else {
          kernels_.expanded_product(
              {tile.from(k), tile.rows, expanded.data(), depth, sums, !blocks && k > 0});
        }
        if (!blocks) continue;
        const int group = k / kScaleBlock;
        kernels_.add_scaled(
            sums, tile.rows, tile.scales != nullptr ? tile.scales + group * tile.rows : nullptr,
            reinterpret_cast<const float*>(panel.groups) + 2 * group, totals + r * kPanelWidth);
      }
    }
  }

  void finish(const float* sums, int row, int rows, int panel) const {
    const Projection& projection = matmul_.projection;
    const float* bias = projection.bias;
    if (bias != nullptr) bias += int64_t{matmul_.matrix} * shape_.rows;
    const int first = panel * layout_.outputs;
    kernels_.finish(sums, bias, matmul_.finish, projection.out.row_range(row, rows), first,
                    std::min(layout_.outputs, projection.out.cols - first));
  }

  const Kernels& kernels_;
  const Matmul& matmul_;
  const MatrixShape& shape_;
  PanelLayout layout_;
  int first_row_;
  int end_row_;
  int first_panel_;
  int end_panel_;
};

// Returns the number of tasks, each of which has about `share` bytes of weights.
int split(Matmul& matmul, const PanelLayout& layout, int64_t share) {
  const int rows = matmul.x.rows();
  const int64_t cache = layout.kernel.cache_bytes;
  int64_t panels = std::max<int64_t>(std::min(share, cache) / layout.bytes, 1);
  int blocks = ceil_div(rows, kMaxTaskRows);
  // Rows that outgrow the cache are fetched again by every task, so squarer tasks fetch less.
  while (rows / blocks * matmul.x.row_bytes() > cache && 2 * panels * layout.bytes <= cache &&
         rows / blocks > 2 * panels * kPanelWidth) {
    blocks *= 2;
    panels *= 2;
  }
  matmul.rows_per_task = round_up(ceil_div(rows, blocks), layout.kernel.rows);
  matmul.panels_per_task = static_cast<int>(panels);
  return ceil_div(layout.panels, panels) * ceil_div(rows, matmul.rows_per_task);
}

}  // namespace

void multiply(const Context& context, std::span<Matmul> matmuls) {
  int64_t bytes = 0;
  for (const Matmul& matmul : matmuls) {
    const PanelLayout layout(context.kernels, matmul.projection.weight->shape);
    bytes += layout.bytes * layout.panels * ceil_div(matmul.x.rows(), kMaxTaskRows);
  }
  if (bytes == 0) return;
  int tasks = 0;
  for (Matmul& matmul : matmuls) {
    const MatrixShape& shape = matmul.projection.weight->shape;
    PLAIT_CHECK(matmul.projection.out.cols == shape.section_rows());
    PLAIT_CHECK(shape.gated == (matmul.finish >= Finish::kSiLU));
    matmul.first_task = tasks;
    tasks += split(matmul, PanelLayout(context.kernels, shape),
                   bytes / (kTasksPerThread * context.pool.threads()));
  }
  context.pool.run(tasks, [&](int task, int /*thread*/) {
    const Matmul& matmul = *(std::partition_point(matmuls.begin(), matmuls.end(),
                                                  [&](auto& m) { return m.first_task <= task; }) -
                             1);
    Task(context.kernels, matmul, task - matmul.first_task).run();
  });
}

}  // namespace plait::cpu
