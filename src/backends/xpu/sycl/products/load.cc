// Loading a matrix: its rows go to the device as they are stored, and kernels make panels of them.
#include <algorithm>
#include <vector>

#include "backends/xpu/sycl/kernels.h"
#include "backends/xpu/sycl/products/panels.h"
#include "backends/xpu/sycl/queue.h"
#include "ops/dummy.h"

namespace plait::xpu {
namespace {

constexpr size_t kMostStagedBytes = size_t{16} << 20;

// Consecutive rows, which may run through several sections.
struct Run {
  int64_t first_row = 0;  // Among all of the matrix.
  int rows = 0;
};

// `element(row, col)` gives the bits of one, with rows counted from the run's first.
template <typename Source>
void pack(Queue& queue, const Matrix& matrix, Run run, const Source& element) {
  const MatrixShape shape = matrix.shape;
  const Panels panels(matrix);
  const int per_word = elements_per_word(elements_of(shape));
  queue.launch_always({ceil_div(run.rows, kLanes)}, kMostSubGroups, [=](Thread thread) {
    const int row = thread.x() * kLanes + thread.lane();
    if (row >= run.rows) return;
    const auto section = static_cast<int>((run.first_row + row) / shape.section_rows());
    const auto place = static_cast<int>((run.first_row + row) % shape.section_rows());
    for (int word = thread.sub_group(); word < shape.cols / per_word; word += kMostSubGroups) {
      uint32_t bits = 0;
      for (int i = 0; i < per_word; ++i)
        bits |= element(row, word * per_word + i) << 32 / per_word * i;
      panels.word(section, place, word) = bits;
    }
  });
}

void pack_dummy(Queue& queue, const Matrix& matrix, DummyWeights dummy) {
  const MatrixShape shape = matrix.shape;
  pack(queue, matrix, {0, shape.count * shape.rows}, [=](int row, int col) -> uint32_t {
    const float unit = dummy_unit(dummy.seed, uint64_t{1} * row * shape.cols + col);
    if (shape.format == WeightFormat::kBF16) return float_to_bf16(unit * dummy.limit);
    if (shape.format == WeightFormat::kInt8Row)
      return static_cast<int>(sycl::rint(unit * 127)) & 0xff;
    return shape.e5m2 ? dummy_e5m2(unit) : to_e4m3(unit * kE4M3Max);
  });
}

void pack_parts(Queue& queue, Device& device, const Matrix& matrix,
                std::span<const MatrixPart> parts) {
  const int cols = matrix.shape.cols;
  size_t staged_bytes = 0;
  for (const MatrixPart& part : parts) {
    const size_t row_bytes = cols * size_of(part.dtype);
    staged_bytes =
        std::max({staged_bytes, row_bytes, std::min(kMostStagedBytes, part.rows * row_bytes)});
  }
  const Buffer staging = device.allocate(staged_bytes);
  Run run;
  for (const MatrixPart& part : parts) {
    const size_t row_bytes = cols * size_of(part.dtype);
    for (int done = 0; done < part.rows; done += run.rows, run.first_row += run.rows) {
      run.rows = std::min(part.rows - done, static_cast<int>(staged_bytes / row_bytes));
      device.copy(staging.get(), static_cast<const std::byte*>(part.data) + done * row_bytes,
                  run.rows * row_bytes);
      const Tensor staged = Tensor::dense(staging.get(), part.dtype, run.rows, cols);
      pack(queue, matrix, run, [=](int row, int col) -> uint32_t {
        if (size_of(staged.dtype) == 1) return staged.row<uint8_t>(row)[col];
        if (staged.dtype == DType::kF32) return float_to_bf16(staged.row<float>(row)[col]);
        const uint16_t bits = staged.row<uint16_t>(row)[col];
        return staged.dtype == DType::kF16 ? float_to_bf16(from_f16(bits)) : bits;
      });
    }
  }
  PLAIT_CHECK(run.first_row == int64_t{matrix.shape.count} * matrix.shape.rows);
}

// As Panels has them, with room for the sums.
std::vector<float> scales_of(const MatrixSource& source) {
  const MatrixShape& shape = source.shape;
  Panels panels({shape});
  const bool blocks = shape.format == WeightFormat::kFP8Block;
  const int64_t count = blocks ? int64_t{panels.sections} *
                                     ceil_div(panels.section_rows, kScaleBlock) * panels.row_blocks
                               : panels.rows() * (shape.format == WeightFormat::kInt8Row ? 2 : 1);
  std::vector<float> scales(count,
                            source.dummy ? dummy_scale(shape.format, source.dummy->limit) : 0);
  panels.scales = scales.data();
  int64_t first_row = 0;
  for (const MatrixPart& part : source.parts) {
    const auto section = static_cast<int>(first_row / shape.section_rows());
    const auto row = static_cast<int>(first_row % shape.section_rows());
    if (!blocks) std::copy_n(part.row_scales, part.rows, &panels.row_scale(section, row));
    for (int i = 0; blocks && i < ceil_div(part.rows, kScaleBlock) * panels.row_blocks; ++i)
      panels.block_scales(section, row)[i] = load_as_float(part.scales, part.scale_dtype, i);
    first_row += part.rows;
  }
  return scales;
}

void sum_rows(Queue& queue, const Panels& panels) {
  queue.launch_always({panels.section_rows / kLanes, panels.sections}, 1, [=](Thread thread) {
    const int row = thread.x() * kLanes + thread.lane();
    int32_t sum = 0;
    for (int word = 0; word < panels.row_words; ++word) {
      const uint32_t bytes = panels.word(thread.y(), row, word);
      for (int i = 0; i < 4; ++i) sum += static_cast<int8_t>(bytes >> 8 * i);
    }
    panels.row_sum(thread.y(), row) = sum;
  });
}

}  // namespace

Matrix load_matrix(Queue& queue, Device& device, const MatrixSource& source) {
  Matrix matrix{source.shape};
  const Panels sizes(matrix);
  const size_t bytes = sizes.rows() * sizes.row_words * sizeof(uint32_t);
  matrix.elements = device.allocate(bytes);
  device.fill(matrix.elements.get(), 0, bytes);
  source.dummy ? pack_dummy(queue, matrix, *source.dummy)
               : pack_parts(queue, device, matrix, source.parts);
  if (source.shape.format == WeightFormat::kBF16) return matrix;
  const std::vector<float> scales = scales_of(source);
  matrix.scales = device.upload(scales.data(), std::span(scales).size_bytes());
  if (source.shape.input.zero != 0) sum_rows(queue, Panels(matrix));
  return matrix;
}

}  // namespace plait::xpu
