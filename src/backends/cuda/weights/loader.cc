#include "backends/cuda/weights/loader.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <thread>
#include <vector>

#include "backends/cuda/weights/pack.h"
#include "base/error.h"

namespace plait::cuda {
namespace {

constexpr size_t kStageBytes = size_t{128} << 20;
constexpr size_t kBytesPerThread = size_t{2} << 20;
constexpr size_t kMaxThreads = 16;

using Bytes = std::span<const std::byte>;

// Copies bytes [begin, end) of the pieces laid end to end.
void copy_share(std::byte* to, std::span<const Bytes> pieces, size_t begin, size_t end) {
  size_t offset = 0;
  for (const Bytes piece : pieces) {
    const size_t first = std::max(begin, offset);
    const size_t last = std::min(end, offset + piece.size());
    if (first < last) std::memcpy(to + first, piece.data() + (first - offset), last - first);
    offset += piece.size();
  }
}

// The sources are mapped files, whose page faults make one thread far slower than the bus.
void concatenate(std::byte* to, std::span<const Bytes> pieces, size_t bytes) {
  const size_t cores = std::clamp<size_t>(std::thread::hardware_concurrency(), 1, kMaxThreads);
  const size_t share = std::max(kBytesPerThread, ceil_div(bytes, cores));
  std::vector<std::jthread> threads;
  for (size_t begin = share; begin < bytes; begin += share) {
    threads.emplace_back(copy_share, to, pieces, begin, begin + share);
  }
  copy_share(to, pieces, 0, share);
}

std::vector<float> scales_of(const MatrixSource& source) {
  const MatrixShape& shape = source.shape;
  const size_t blocks = ceil_div(shape.cols, kScaleBlock);
  const size_t count = blocks * shape.sections() * ceil_div(shape.section_rows(), kScaleBlock);
  std::vector<float> scales;
  if (source.dummy) scales.assign(count, source.dummy->limit / kE4M3Max);
  for (const MatrixPart& part : source.parts) {
    for (size_t i = 0; i < blocks * ceil_div(part.rows, kScaleBlock); ++i) {
      scales.push_back(load_as_float(part.scales, part.scale_dtype, i));
    }
  }
  PLAIT_CHECK(scales.size() == count);
  return scales;
}

}  // namespace

Matrix MatrixLoader::load(const MatrixSource& source) {
  const MatrixShape& shape = source.shape;
  PLAIT_CHECK(shape.cols % 8 == 0);
  Matrix matrix{.shape = shape};
  const size_t bytes = PackedMatrix::of(matrix).section_bytes() * shape.sections();
  matrix.elements = device_.allocate(bytes);
  device_.fill(matrix.elements.get(), 0, bytes);
  if (shape.format == WeightFormat::kFP8Block) {
    const std::vector<float> scales = scales_of(source);
    matrix.scales = device_.upload(scales.data(), scales.size() * sizeof(float));
  }
  if (source.dummy) {
    pack_dummy_rows(queue_, PackedMatrix::of(matrix),
                    {.count = int64_t{shape.count} * shape.rows, .cols = shape.cols},
                    *source.dummy);
  } else {
    load_parts(source, matrix);
  }
  return matrix;
}

MatrixLoader::Stage& MatrixLoader::free_stage() {
  Stage& stage = stages_.at(turn_++ % stages_.size());
  if (stage.memory) {
    stage.packed->wait();
  } else {
    stage = {device_.allocate_pinned(kStageBytes), device_.make_event()};
  }
  return stage;
}

void MatrixLoader::load_parts(const MatrixSource& source, const Matrix& matrix) {
  RowRange rows{.cols = source.shape.cols};
  std::vector<Bytes> pieces;
  DType dtype = DType::kBF16;
  const auto flush = [&] {
    if (rows.count == 0) return;
    Stage& stage = free_stage();
    concatenate(static_cast<std::byte*>(stage.memory.get()), pieces,
                rows.count * rows.cols * size_of(dtype));
    pack_rows(queue_, PackedMatrix::of(matrix), rows, stage.memory.get(), dtype);
    stage.packed->record();
    rows.first += rows.count;
    rows.count = 0;
    pieces.clear();
  };

  for (const MatrixPart& part : source.parts) {
    if (part.dtype != dtype) flush();
    dtype = part.dtype;
    const size_t row_bytes = rows.cols * size_of(dtype);
    const auto stage_rows = static_cast<int64_t>(kStageBytes / row_bytes);
    for (int64_t done = 0; done < part.rows;) {
      const int64_t count = std::min(part.rows - done, stage_rows - rows.count);
      pieces.emplace_back(static_cast<const std::byte*>(part.data) + done * row_bytes,
                          count * row_bytes);
      done += count;
      rows.count += count;
      if (rows.count == stage_rows) flush();
    }
  }
  flush();
  PLAIT_CHECK(rows.first == int64_t{source.shape.count} * source.shape.rows);
}

}  // namespace plait::cuda
