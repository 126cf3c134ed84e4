#include "checkpoint/weight_rows.h"

#include <algorithm>
#include <cmath>
#include <exception>
#include <memory>
#include <utility>

#include "base/error.h"
#include "base/format.h"

namespace plait {
namespace {

InputRule widest(std::span<const WeightRows> parts) {
  InputRule rule = parts.front().shape.input;
  if (rule.kind != InputRule::kStatic) return rule;
  bool same_zero = true;
  double low = 0;
  double high = 0;
  for (const WeightRows& part : parts) {
    const InputRule& own = part.shape.input;
    same_zero &= own.zero == rule.zero;
    rule.scale = std::max(rule.scale, own.scale);
    low = std::min(low, double{own.scale} * (-128 - own.zero));
    high = std::max(high, double{own.scale} * (127 - own.zero));
  }
  if (same_zero) return rule;
  rule.scale = static_cast<float>((high - low) / 255);
  rule.zero = static_cast<int32_t>(std::lround(-128 - low / rule.scale));
  return rule;
}

// For symmetric rows in a matrix that has others too.
void add_zeros(MatrixPart& part, const MatrixShape& shape) {
  const size_t count = size_t{1} * part.rows * ceil_div(shape.cols, shape.group);
  auto* zeros = allocate<uint8_t>(part, count);
  std::fill_n(zeros, count, kInt4Zero);
  part.zeros = zeros;
}

// A copy of `bytes` from `first` on, of each row.
const void* copy_columns(MatrixPart& owner, const void* from, int rows, size_t row_bytes,
                         size_t first, size_t bytes) {
  auto* to = allocate<std::byte>(owner, rows * bytes);
  for (int row = 0; row < rows; ++row)
    std::copy_n(static_cast<const std::byte*>(from) + row * row_bytes + first, bytes,
                to + row * bytes);
  return to;
}

MatrixPart cut_columns(MatrixPart part, const MatrixShape& whole, int first, int count) {
  const size_t bits = bits_of(whole.format) == 4 ? 4 : 8 * size_of(part.dtype);
  part.data = copy_columns(part, part.data, part.rows, whole.cols * bits / 8, first * bits / 8,
                           count * bits / 8);
  const int group = whole.scale_cols();
  if (group == 0) return part;
  const auto cut_groups = [&](const void* from, size_t size) {
    return copy_columns(part, from, ceil_div(part.rows, whole.scale_rows()),
                        ceil_div(whole.cols, group) * size, first / group * size,
                        ceil_div(count, group) * size);
  };
  part.scales = cut_groups(part.scales, size_of(part.scale_dtype));
  if (part.zeros != nullptr) part.zeros = static_cast<const uint8_t*>(cut_groups(part.zeros, 1));
  return part;
}

}  // namespace

WeightRows WeightRows::slice(int first, int count) const {
  PLAIT_CHECK(first >= 0 && count > 0 && first + count <= shape.rows);
  for (const int edge : {first, first + count}) {
    if (edge % shape.scale_rows() == 0 || edge == shape.rows) continue;
    throw ConfigError(
        str("Tensor {} has to be split at row {}, inside a block of {} rows that share FP8 scales. "
            "Use a checkpoint that leaves it unquantised.",
            name, edge, shape.scale_rows()));
  }
  WeightRows rows = *this;
  rows.offset += first;
  rows.shape.rows = count;
  return rows;
}

// A scale of a whole row serves each part of it.
int WeightRows::col_granule() const {
  const bool whole_row = shape.format == WeightFormat::kInt4 && shape.group >= shape.cols;
  return std::max(bits_of(shape.format) == 4 ? 32 : 8, whole_row ? 0 : shape.scale_cols());
}

WeightRows WeightRows::columns(int first, int count) const {
  PLAIT_CHECK(first >= 0 && count > 0 && first + count <= shape.cols);
  if (count == shape.cols) return *this;
  for (const int edge : {first, first + count}) {
    if (edge % col_granule() == 0 || edge == shape.cols) continue;
    throw ConfigError(str("Tensor {} would be split at column {}, inside a block of {}.", name,
                          edge, col_granule()));
  }
  WeightRows rows = *this;
  rows.shape.cols = count;
  if (shape.group >= shape.cols) rows.shape.group = count;
  if (!reader) return rows;
  rows.copies = true;
  rows.reader = [read = reader, whole = shape, first, count](int first_row, int row_count) {
    return cut_columns(read(first_row, row_count), whole, first, count);
  };
  return rows;
}

bool can_stack(const MatrixShape& a, const MatrixShape& b) {
  return a.format == b.format && a.e5m2 == b.e5m2 && a.input.kind == b.input.kind &&
         a.group == b.group;
}

MatrixShape stacked_shape(std::span<const WeightRows> parts) {
  const WeightRows& first = parts.front();
  MatrixShape shape = first.shape;
  for (const WeightRows& part : parts.subspan(1)) {
    if (!can_stack(first.shape, part.shape)) {
      throw ConfigError(
          str("Tensor {} is {} and {} is {}, but Plait runs them as one matrix. Use a checkpoint "
              "that quantises both alike.",
              first.name, describe_format(first.shape), part.name, describe_format(part.shape)));
    }
    shape.rows += part.shape.rows;
    shape.zeros |= part.shape.zeros;
  }
  shape.input = widest(parts);
  return shape;
}

std::vector<MatrixPart> read_parts(std::span<const WeightRows> parts, const MatrixShape& shape,
                                   ThreadPool& pool) {
  // A few tasks for each thread, and no more, since back ends pay for each part.
  const int task_rows =
      round_up(ceil_div(shape.count * shape.rows, 4 * pool.threads()), kScaleBlock);
  std::vector<WeightRows> tasks;
  for (const WeightRows& part : parts) {
    const int step = part.copies ? task_rows : part.shape.rows;
    for (int first = 0; first < part.shape.rows; first += step) {
      tasks.push_back(part.slice(first, std::min(step, part.shape.rows - first)));
    }
  }
  std::vector<MatrixPart> read(tasks.size());
  std::vector<std::exception_ptr> errors(tasks.size());
  pool.run(static_cast<int>(tasks.size()), [&](int task, int) {
    try {
      read[task] = tasks[task].read();
      if (shape.zeros && read[task].zeros == nullptr) add_zeros(read[task], shape);
    } catch (...) {
      errors[task] = std::current_exception();
    }
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
  return read;
}

void* allocate_bytes(MatrixPart& part, size_t bytes) {
  struct Block {
    std::unique_ptr<std::byte[]> memory;
    std::shared_ptr<const void> earlier;
  };
  const auto block = std::make_shared<Block>(
      Block{std::make_unique_for_overwrite<std::byte[]>(bytes), std::move(part.owner)});
  part.owner = block;
  return block->memory.get();
}

}  // namespace plait
