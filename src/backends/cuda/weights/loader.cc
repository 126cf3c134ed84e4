#include "backends/cuda/weights/loader.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <thread>
#include <vector>

#include "backends/cuda/microscaled/pack.h"
#include "backends/cuda/weights/scales.h"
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

// One plane of a part.
struct Array {
  const void* data;
  DType dtype;
  size_t row_bytes;
};

Array array_of(const MatrixShape& shape, const MatrixPart& part, Plane plane) {
  if (plane == Plane::kElements) {
    return {part.data, part.dtype,
            shape.cols * size_of(part.dtype) / (bits_of(shape.format) == 4 ? 2 : 1)};
  }
  const size_t groups = ceil_div(shape.cols, shape.scale_cols());
  if (plane == Plane::kZeros) return {part.zeros, DType::kU8, groups};
  return {part.scales, part.scale_dtype, groups * size_of(part.scale_dtype)};
}

}  // namespace

Matrix MatrixLoader::load(const MatrixSource& source) {
  const MatrixShape& shape = source.shape;
  const bool nibbles = bits_of(shape.format) == 4;
  PLAIT_CHECK(shape.cols % (nibbles ? kStepCols : 8) == 0);
  if (shape.microscaled) return load_microscaled(source);
  Matrix matrix{.shape = shape};
  const size_t bytes = PackedMatrix::of(matrix).section_bytes() * shape.sections();
  matrix.elements = device_.allocate(bytes);
  device_.fill(matrix.elements.get(), 0, bytes);
  if (const std::vector<float> scales = gather_scales(source); !scales.empty()) {
    matrix.scales = device_.upload(scales.data(), scales.size() * sizeof(float));
  }
  const auto load_plane = [&](Plane plane) {
    source.dummy ? pack_dummy_rows(queue_, matrix, plane, *source.dummy)
                 : load_parts(source, matrix, plane);
  };
  load_plane(Plane::kElements);
  if (nibbles) load_plane(Plane::kScales);
  if (shape.zeros) load_plane(Plane::kZeros);
  if (PackedMatrix::of(matrix).row_offsets != nullptr) sum_rows(queue_, matrix);
  return matrix;
}

Matrix MatrixLoader::load_microscaled(const MatrixSource& source) {
  check_byte_scales(source);
  Matrix matrix{.shape = source.shape};
  const size_t bytes = mx::Packed::of(matrix).bytes();
  matrix.elements = device_.allocate(bytes);
  device_.fill(matrix.elements.get(), 0, bytes);
  for (const Plane plane : {Plane::kElements, Plane::kScales}) {
    source.dummy ? mx::pack_dummy_rows(queue_, matrix, plane, *source.dummy)
                 : load_parts(source, matrix, plane);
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

void MatrixLoader::load_parts(const MatrixSource& source, const Matrix& matrix, Plane plane) {
  const int rows_for_each = plane == Plane::kElements ? 1 : source.shape.scale_rows();
  RowRange rows;
  std::vector<Bytes> pieces;
  Array array{};
  const auto flush = [&] {
    if (rows.count == 0) return;
    Stage& stage = free_stage();
    concatenate(static_cast<std::byte*>(stage.memory.get()), pieces, rows.count * array.row_bytes);
    source.shape.microscaled
        ? mx::pack_rows(queue_, matrix, plane, rows, stage.memory.get())
        : pack_rows(queue_, matrix, plane, rows, stage.memory.get(), array.dtype);
    stage.packed->record();
    rows.first += rows.count;
    rows.count = 0;
    pieces.clear();
  };

  for (const MatrixPart& part : source.parts) {
    const Array next = array_of(source.shape, part, plane);
    if (next.dtype != array.dtype) flush();
    array = next;
    const size_t row_bytes = array.row_bytes;
    const auto stage_rows = static_cast<int64_t>(kStageBytes / row_bytes);
    const int64_t part_rows = part.rows / rows_for_each;
    for (int64_t done = 0; done < part_rows;) {
      const int64_t count = std::min(part_rows - done, stage_rows - rows.count);
      pieces.emplace_back(static_cast<const std::byte*>(array.data) + done * row_bytes,
                          count * row_bytes);
      done += count;
      rows.count += count;
      if (rows.count == stage_rows) flush();
    }
  }
  flush();
  PLAIT_CHECK(rows.first * rows_for_each == int64_t{source.shape.count} * source.shape.rows);
}

}  // namespace plait::cuda
