#include "backends/cpu/panels.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "backends/cpu/source_rows.h"

namespace plait::cpu {
namespace {

// A sum of this many products of 255 and 128 still fits 32 bits.
constexpr int kMaxIntegerCols = 1 << 16;

bool multiplies_integers(const MatrixShape& shape) {
  return shape.format == WeightFormat::kInt8Row && shape.quantizes_input();
}

int group_bytes_of(const MatrixShape& shape) {
  if (shape.format == WeightFormat::kFP8Block) return 2 * sizeof(float);
  if (shape.format == WeightFormat::kFP8Tile) return 1;
  return kPanelWidth * (shape.format != WeightFormat::kInt4 ? 1 : shape.zeros ? 3 : 2);
}

// Each output has kBytes together.
template <int kBytes>
void scatter(const uint8_t* row, int row_bytes, uint8_t* panel, int n) {
  for (int i = 0; i < row_bytes; i += kBytes) {
    std::memcpy(panel + i * kPanelWidth + n * kBytes, row + i, kBytes);
  }
}

void fill_groups(const MatrixShape& shape, const PanelLayout& layout, const SourceRow& row,
                 uint8_t* group, int n) {
  if (shape.format == WeightFormat::kFP8Block && n % kHalfPanel != 0) return;
  if (shape.format == WeightFormat::kFP8Tile && n != 0) return;
  for (int i = 0; i < layout.groups; ++i, group += layout.group_bytes) {
    if (shape.format == WeightFormat::kFP8Block) {
      reinterpret_cast<float*>(group)[n / kHalfPanel] = row.group_scale(i) * kE4M3Shortfall;
    } else if (shape.format == WeightFormat::kInt4) {
      reinterpret_cast<uint16_t*>(group)[n] = float_to_bf16(row.group_scale(i));
      if (shape.zeros) group[2 * kPanelWidth + n] = row.zero(i);
    } else {
      group[n] = row.group_code(i);
    }
  }
}

void fill_output(const MatrixShape& shape, const PanelLayout& layout, const SourceRow& row,
                 const Panel& panel, int n, uint16_t* buffer) {
  const int bits = bits_of(shape.format);
  const int together = layout.integers ? layout.kernel.lane_inputs : bits == 8 ? 1 : 4;
  const uint8_t* elements = row.elements(buffer);
  const auto copy = together == 1 ? scatter<1> : together == 2 ? scatter<2> : scatter<4>;
  copy(elements, shape.cols * bits / 8, panel.elements, n);
  if (panel.scales != nullptr) {
    const bool e4m3 = shape.format != WeightFormat::kInt8Row;
    panel.scales[n] = row.row_scale() * (e4m3 ? kE4M3Shortfall : 1);
  }
  if (panel.excess != nullptr) {
    const auto* values = reinterpret_cast<const int8_t*>(elements);
    panel.excess[n] =
        (kInt8InputOffset + shape.input.zero) * std::accumulate(values, values + shape.cols, 0);
  }
  fill_groups(shape, layout, row, panel.groups, n);
}

void fill_panel(const Matrix& matrix, const PanelLayout& layout, const SourceRows& source,
                int index, uint16_t* buffer) {
  const MatrixShape& shape = matrix.shape;
  const Panel panel = layout.panel(matrix, index);
  std::memset(panel.elements, 0, layout.bytes);
  if (layout.scale_bytes > 0) std::memset(panel.groups - layout.row_bytes, 0, layout.scale_bytes);
  for (int n = 0; n < kPanelWidth; ++n) {
    const int output = index % layout.panels * layout.outputs + n % layout.outputs;
    if (output >= shape.section_rows()) continue;
    const int64_t row = int64_t{index / layout.panels} * shape.rows +
                        n / layout.outputs * shape.section_rows() + output;
    fill_output(shape, layout, source[row], panel, n, buffer);
  }
}

}  // namespace

const TileKernel& kernel_for(const Kernels& kernels, const MatrixShape& shape) {
  return multiplies_integers(shape) ? kernels.int8 : kernels.bf16;
}

std::string describe_kernel(const Kernels& kernels, const MatrixShape& shape) {
  const PanelLayout layout(kernels, shape);
  return std::string(layout.kernel.name) + " (" + kernels.name + ")" +
         (layout.packed ? ", expanding weights as they are read" : "");
}

PanelLayout::PanelLayout(const Kernels& kernels, const MatrixShape& shape)
    : kernel(kernel_for(kernels, shape)),
      integers(multiplies_integers(shape)),
      packed(shape.format != WeightFormat::kBF16 && !integers),
      outputs(shape.gated ? kHalfPanel : kPanelWidth),
      panels(ceil_div(shape.section_rows(), outputs)),
      depth(round_up(shape.cols, kernel.step)),
      bytes(int64_t{depth} * kPanelWidth * bits_of(shape.format) / 8),
      groups(shape.scale_cols() > 0 ? ceil_div(shape.cols, shape.scale_cols()) : 0),
      group_bytes(group_bytes_of(shape)),
      row_bytes(kPanelWidth * 4 *
                (integers                       ? 2
                 : has_row_scales(shape.format) ? 1
                                                : 0)),
      scale_bytes(row_bytes + groups * group_bytes) {}

Panel PanelLayout::panel(const Matrix& matrix, int64_t index) const {
  uint8_t* scales = static_cast<uint8_t*>(matrix.scales.get()) + index * scale_bytes;
  return {.elements = static_cast<uint8_t*>(matrix.elements.get()) + index * bytes,
          .scales = row_bytes > 0 ? reinterpret_cast<float*>(scales) : nullptr,
          .excess = integers ? reinterpret_cast<int32_t*>(scales) + kPanelWidth : nullptr,
          .groups = scales + row_bytes};
}

Matrix load_matrix(const Context& context, Device& device, const MatrixSource& source) {
  const MatrixShape& shape = source.shape;
  PLAIT_CHECK(shape.cols % (bits_of(shape.format) == 4 ? 32 : kTileStep) == 0);
  const PanelLayout layout(context.kernels, shape);
  if (layout.integers && shape.cols > kMaxIntegerCols) {
    throw ConfigError("An INT8 matrix has " + std::to_string(shape.cols) +
                      " inputs, and the CPU's 32-bit sums allow " +
                      std::to_string(kMaxIntegerCols) + ". Use --activation-dtype bfloat16.");
  }
  const int panels = shape.count * layout.panels;
  Matrix matrix{.shape = shape, .elements = device.allocate(panels * layout.bytes)};
  if (layout.scale_bytes > 0) matrix.scales = device.allocate(int64_t{panels} * layout.scale_bytes);
  const SourceRows rows(source);
  const int64_t stride = round_up(shape.cols, 64);
  std::vector<uint16_t> buffers(stride * context.pool.threads());
  context.pool.run(panels, [&](int panel, int thread) {
    fill_panel(matrix, layout, rows, panel, buffers.data() + stride * thread);
  });
  return matrix;
}

void unpack_row(const Kernels& kernels, const Matrix& matrix, int row, uint16_t* out) {
  const uint8_t* panel =
      PanelLayout(kernels, matrix.shape).panel(matrix, row / kPanelWidth).elements;
  for (int k = 0; k < matrix.shape.cols; k += 2) {
    std::memcpy(out + k, panel + panel_index(row % kPanelWidth, k) * sizeof(uint16_t),
                2 * sizeof(uint16_t));
  }
}

}  // namespace plait::cpu
