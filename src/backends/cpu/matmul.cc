// Work      A task is a block of rows by a run of panels. The panels stay in the L2 cache while the
//           tiles pass, and each tile meets a panel over its whole depth, with sums in registers.
// Order     That of kernels.h; FP8 groups are scaled and added from first to last. How the work is
//           split changes no bit.
#include "backends/cpu/matmul.h"

#include <algorithm>
#include <array>

#include "backends/cpu/panels.h"

namespace plait::cpu {
namespace {

constexpr int kBlockRows = 48 * kMaxTileRows;
constexpr int64_t kTaskWeightBytes = 256 << 10;
constexpr int kTasksPerThread = 4;  // At least, so that threads finish together.
// The rows that share one widening of FP8 weights.
constexpr int kWidenedRows = 4 * kMaxTileRows;

class Task {
 public:
  Task(const Kernels& kernels, const Matmul& matmul, int index)
      : kernels_(kernels),
        matmul_(matmul),
        weights_(*matmul.projection.weight),
        layout_(weights_.shape) {
    const int blocks = ceil_div(matmul.x.rows(), kBlockRows);
    first_row_ = index % blocks * kBlockRows;
    end_row_ = std::min(first_row_ + kBlockRows, matmul.x.rows());
    first_panel_ = index / blocks * matmul.panels_per_task;
    end_panel_ = std::min(first_panel_ + matmul.panels_per_task, layout_.panels);
  }

  void run() const {
    const bool fp8 = weights_.shape.format == WeightFormat::kFP8Block;
    const int step = fp8 ? kWidenedRows : kernels_.tile_rows;
    for (int row = first_row_; row < end_row_; row += step) {
      const int rows = std::min(step, end_row_ - row);
      for (int panel = first_panel_; panel < end_panel_; ++panel) {
        alignas(64) std::array<float, kWidenedRows * kPanelWidth> sums;
        const int64_t index = int64_t{matmul_.matrix} * layout_.panels + panel;
        if (fp8) {
          sum_fp8(row, rows, index, sums.data());
        } else {
          kernels_.product(matmul_.x.tile(row).data, rows, elements<uint16_t>(index), kPanelWidth,
                           weights_.shape.cols, sums.data());
        }
        store(sums.data(), row, rows, panel);
      }
    }
  }

 private:
  template <typename T>
  const T* elements(int64_t panel) const {
    return static_cast<const T*>(weights_.elements.get()) + panel * layout_.elements;
  }

  void sum_fp8(int row, int rows, int64_t panel, float* totals) const {
    const float* scales =
        static_cast<const float*>(weights_.scales.get()) + panel * layout_.groups * 2;
    std::fill_n(totals, rows * kPanelWidth, 0.0F);
    for (int group = 0; group < layout_.groups; ++group) {
      const int k = group * kScaleBlock;
      const int depth = std::min(kScaleBlock, weights_.shape.cols - k);
      alignas(64) std::array<uint16_t, kScaleBlock * kPanelWidth> widened;
      kernels_.widen_e4m3(elements<uint8_t>(panel) + k * kPanelWidth, depth * kPanelWidth,
                          widened.data());
      for (int r = 0; r < rows; r += kernels_.tile_rows) {
        const Tiles::Tile tile = matmul_.x.tile(row + r);
        alignas(64) std::array<float, kMaxTileRows * kPanelWidth> sums;
        kernels_.product(tile.from(k), tile.rows, widened.data(), kPanelWidth, depth, sums.data());
        kernels_.add_scaled(sums.data(), tile.rows, tile.scales + group * tile.rows,
                            scales + group * 2, totals + r * kPanelWidth);
      }
    }
  }

  void store(const float* sums, int row, int rows, int panel) const {
    const Tensor out = matmul_.projection.out.row_range(row, rows);
    const int first = panel * layout_.outputs;
    const int count = std::min(layout_.outputs, out.cols - first);
    if (weights_.shape.gated) {
      kernels_.store_gated(sums, out, first, count);
    } else {
      kernels_.store_sums(sums, matmul_.projection.bias, matmul_.accumulate, out, first, count);
    }
  }

  const Kernels& kernels_;
  const Matmul& matmul_;
  const Matrix& weights_;
  PanelLayout layout_;
  int first_row_;
  int end_row_;
  int first_panel_;
  int end_panel_;
};

}  // namespace

void multiply(const Context& context, std::span<Matmul> matmuls) {
  int64_t bytes = 0;
  for (const Matmul& matmul : matmuls) {
    const PanelLayout layout(matmul.projection.weight->shape);
    bytes += layout.bytes * layout.panels * ceil_div(matmul.x.rows(), kBlockRows);
  }
  const int64_t task_bytes =
      std::min(kTaskWeightBytes, bytes / (kTasksPerThread * context.pool.threads()));
  int tasks = 0;
  for (Matmul& matmul : matmuls) {
    const MatrixShape& shape = matmul.projection.weight->shape;
    PLAIT_CHECK(matmul.projection.out.cols == shape.section_rows());
    const PanelLayout layout(shape);
    matmul.panels_per_task = static_cast<int>(std::max<int64_t>(task_bytes / layout.bytes, 1));
    matmul.first_task = tasks;
    tasks +=
        ceil_div(layout.panels, matmul.panels_per_task) * ceil_div(matmul.x.rows(), kBlockRows);
  }
  context.pool.run(tasks, [&](int task, int /*thread*/) {
    const Matmul& matmul = *(std::partition_point(matmuls.begin(), matmuls.end(),
                                                  [&](auto& m) { return m.first_task <= task; }) -
                             1);
    Task(context.kernels, matmul, task - matmul.first_task).run();
  });
}

}  // namespace plait::cpu
