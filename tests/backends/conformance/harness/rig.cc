#include "backends/conformance/harness/rig.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

namespace plait::conformance {

Buffer Rig::allocate(size_t bytes) {
  const size_t capacity = std::bit_ceil(std::max<size_t>(bytes, 256));
  auto node = spare_.extract(capacity);
  const Buffer memory = node ? node.mapped() : device().allocate(capacity);
  if (bytes > 0) device().fill(memory.get(), kPoison, bytes);
  return {memory.get(), [this, capacity, memory](void*) { spare_.emplace(capacity, memory); }};
}

const Matrix* Rig::load(const MatrixSource& source) {
  return &matrices_.emplace_back(backend_.load_matrix(source));
}

void Rig::download(void* to, const void* from, size_t bytes) const {
  if (bytes > 0) device().copy(to, from, bytes);
  device().synchronize();
}

Grid Rig::download(const void* from, DType dtype, int rows, int cols) const {
  Grid grid(dtype, rows, cols);
  download(grid.row(0), from, rows * grid.row_bytes());
  return grid;
}

size_t Rig::run(const std::function<void()>& ops, Launch launch, const Repeats& repeats) {
  Scratch& scratch = backend_.scratch();
  scratch.start_measuring();
  ops();
  const size_t bytes = scratch.peak_bytes();

  std::array<uint8_t, 256> guard{};
  scratch.reserve(device(), bytes + guard.size());
  auto* memory = scratch.scope().take_array<uint8_t>(bytes + guard.size());
  device().fill(memory, kPoison, bytes + guard.size());
  const auto graph = launch == Launch::kFromGraph ? device().capture(ops) : nullptr;
  for (int i = 0; i < repeats.count; ++i) {
    if (graph) {
      graph->replay();
    } else {
      ops();
    }
    if (repeats.after_each) repeats.after_each(i);
  }
  download(guard.data(), memory + bytes, guard.size());
  EXPECT_TRUE(is_poison(guard)) << "An op wrote past the " << bytes
                                << " bytes of scratch that its dry run took.";
  return bytes;
}

DeviceGrid::DeviceGrid(Rig& rig, DType dtype, int rows, int cols, Rows alignment) : rig_(&rig) {
  const auto per_16_bytes = static_cast<int>(16 / size_of(dtype));
  const int stride =
      alignment == Rows::kAligned ? round_up(cols + 1, per_16_bytes) : round_up(cols, 2) + 1;
  tensor_ = {nullptr, dtype, rows, cols, stride};
  memory_ = rig.allocate(total_bytes());
  tensor_.data = static_cast<uint8_t*>(memory_.get()) + stride_bytes();
}

DeviceGrid::DeviceGrid(Rig& rig, const Grid& values, Rows alignment)
    : DeviceGrid(rig, values.dtype(), values.rows(), values.cols(), alignment) {
  std::vector<uint8_t> image(values.rows() * stride_bytes(), kPoison);
  for (int row = 0; row < values.rows(); ++row) {
    std::memcpy(&image[row * stride_bytes()], values.row(row), values.row_bytes());
  }
  rig.device().copy(tensor_.data, image.data(), image.size());
}

Grid DeviceGrid::read(const std::string& what) const {
  const auto image = std::make_unique_for_overwrite<uint8_t[]>(total_bytes());
  rig_->download(image.get(), memory_.get(), total_bytes());
  Grid values(tensor_.dtype, tensor_.rows, tensor_.cols);
  std::vector<int> spoiled;
  for (int row = -1; row <= tensor_.rows; ++row) {
    std::span<const uint8_t> rest(&image[(row + 1) * stride_bytes()], stride_bytes());
    if (row >= 0 && row < tensor_.rows) {
      std::memcpy(values.row(row), rest.data(), values.row_bytes());
      rest = rest.subspan(values.row_bytes());
    }
    if (!is_poison(rest)) spoiled.push_back(row);
  }
  if (!spoiled.empty()) {
    ADD_FAILURE() << what << ": written outside its " << tensor_.rows << " rows of " << tensor_.cols
                  << " columns, in " << spoiled.size() << " rows from " << spoiled.front() << " to "
                  << spoiled.back() << ".";
  }
  return values;
}

}  // namespace plait::conformance
