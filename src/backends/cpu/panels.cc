#include "backends/cpu/panels.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "ops/dummy.h"

namespace plait::cpu {
namespace {

// The rows of a source, numbered through all its sections.
class SourceRows {
 public:
  explicit SourceRows(const MatrixSource& source) : source_(source) {
    int64_t rows = 0;
    for (const MatrixPart& part : source.parts) ends_.push_back(rows += part.rows);
    PLAIT_CHECK(source.dummy || rows == int64_t{source.shape.count} * source.shape.rows);
  }

  // The row in its matrix's format: where it lies, or else made in `buffer`.
  const void* elements(int64_t row, uint16_t* buffer) const {
    const int cols = source_.shape.cols;
    const bool fp8 = source_.shape.format == WeightFormat::kFP8Block;
    if (source_.dummy) {
      const auto [seed, limit] = *source_.dummy;
      for (int k = 0; k < cols; ++k) {
        const float unit = dummy_unit(seed, row * cols + k);
        if (fp8) {
          reinterpret_cast<uint8_t*>(buffer)[k] = float_to_e4m3(unit * kE4M3Max);
        } else {
          buffer[k] = float_to_bf16(unit * limit);
        }
      }
      return buffer;
    }
    const auto [part, index] = find(row);
    PLAIT_CHECK(fp8 == (part.dtype == DType::kF8E4M3));
    const void* data =
        static_cast<const std::byte*>(part.data) + index * cols * size_of(part.dtype);
    if (fp8 || part.dtype == DType::kBF16) return data;
    for (int k = 0; k < cols; ++k) buffer[k] = float_to_bf16(load_as_float(data, part.dtype, k));
    return buffer;
  }

  float scale(int64_t row, int group) const {
    if (source_.dummy) return source_.dummy->limit / kE4M3Max;
    const auto [part, index] = find(row);
    return load_as_float(part.scales, part.scale_dtype,
                         index / kScaleBlock * ceil_div(source_.shape.cols, kScaleBlock) + group);
  }

 private:
  struct Place {
    const MatrixPart& part;
    int64_t index;
  };

  Place find(int64_t row) const {
    const auto end = std::upper_bound(ends_.begin(), ends_.end(), row);
    const MatrixPart& part = source_.parts[end - ends_.begin()];
    return {part, row - (*end - part.rows)};
  }

  const MatrixSource& source_;
  std::vector<int64_t> ends_;
};

template <typename Element>
void scatter_row(const void* row, int cols, std::byte* panel, int n) {
  for (int k = 0; k < cols; k += 2) {
    std::memcpy(panel + panel_index(n, k) * sizeof(Element),
                static_cast<const std::byte*>(row) + k * sizeof(Element), 2 * sizeof(Element));
  }
}

// `panel` counts through all the matrices.
void fill_panel(const Matrix& matrix, const SourceRows& source, int panel, uint16_t* buffer) {
  const MatrixShape& shape = matrix.shape;
  const PanelLayout layout(shape);
  const bool fp8 = shape.format == WeightFormat::kFP8Block;
  std::byte* elements = static_cast<std::byte*>(matrix.elements.get()) + panel * layout.bytes;
  float* scales =
      fp8 ? static_cast<float*>(matrix.scales.get()) + int64_t{panel} * layout.groups * 2 : nullptr;
  std::memset(elements, 0, layout.bytes);
  if (fp8) std::fill_n(scales, layout.groups * 2, 0.0F);
  for (int n = 0; n < kPanelWidth; ++n) {
    const int output = panel % layout.panels * layout.outputs + n % layout.outputs;
    if (output >= shape.section_rows()) continue;
    const int64_t row = int64_t{panel / layout.panels} * shape.rows +
                        n / layout.outputs * shape.section_rows() + output;
    const auto scatter = fp8 ? scatter_row<uint8_t> : scatter_row<uint16_t>;
    scatter(source.elements(row, buffer), shape.cols, elements, n);
    if (!fp8 || n % kHalfPanel != 0) continue;
    for (int group = 0; group < layout.groups; ++group) {
      scales[group * 2 + n / kHalfPanel] = source.scale(row, group);
    }
  }
}

}  // namespace

Matrix load_matrix(const Context& context, Device& device, const MatrixSource& source) {
  const MatrixShape& shape = source.shape;
  PLAIT_CHECK(shape.cols % kTileStep == 0);
  const PanelLayout layout(shape);
  const int panels = shape.count * layout.panels;
  Matrix matrix{.shape = shape, .elements = device.allocate(panels * layout.bytes)};
  if (shape.format == WeightFormat::kFP8Block) {
    matrix.scales = device.allocate(sizeof(float) * panels * layout.groups * 2);
  }
  const SourceRows rows(source);
  std::vector<uint16_t> buffers(int64_t{shape.cols} * context.pool.threads());
  context.pool.run(panels, [&](int panel, int thread) {
    fill_panel(matrix, rows, panel, buffers.data() + int64_t{shape.cols} * thread);
  });
  return matrix;
}

void unpack_row(const Matrix& matrix, int row, uint16_t* out) {
  const uint16_t* panel = static_cast<const uint16_t*>(matrix.elements.get()) +
                          row / kPanelWidth * PanelLayout(matrix.shape).elements;
  for (int k = 0; k < matrix.shape.cols; k += 2) {
    std::memcpy(out + k, panel + panel_index(row % kPanelWidth, k), 2 * sizeof(uint16_t));
  }
}

}  // namespace plait::cpu
