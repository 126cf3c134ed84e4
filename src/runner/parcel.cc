#include "runner/parcel.h"

#include <numeric>
#include <utility>

namespace plait {
namespace {

size_t padded(size_t bytes) { return round_up(bytes, 256); }

// Of the sample rows, the rows, the sequences, and each tensor.
std::vector<size_t> sizes_of(const StepShape& shape, std::span<const RowFormat> formats) {
  std::vector sizes{padded(sizeof(int32_t) * shape.rows), padded(sizeof(RowInfo) * shape.rows),
                    padded(sizeof(SeqInfo) * shape.seqs)};
  for (const auto [cols, dtype] : formats)
    sizes.push_back(padded(size_of(dtype) * cols * shape.rows));
  return sizes;
}

}  // namespace

size_t Parcel::bytes_for(const StepShape& shape, std::span<const RowFormat> formats) {
  const std::vector<size_t> sizes = sizes_of(shape, formats);
  return std::reduce(sizes.begin(), sizes.end());
}

Parcel::Parcel(std::byte* memory, const StepShape& shape, std::span<const RowFormat> formats) {
  const std::vector<size_t> sizes = sizes_of(shape, formats);
  auto size = sizes.begin();
  const auto next = [&] { return std::exchange(memory, memory + *size++); };
  sample_rows = reinterpret_cast<int32_t*>(next());
  rows = reinterpret_cast<RowInfo*>(next());
  seqs = reinterpret_cast<SeqInfo*>(next());
  for (const auto [cols, dtype] : formats) {
    carried.push_back(Tensor::dense(next(), dtype, shape.rows, cols));
    if (carried.size() == kReturnedTensors) back = {carried[0].row<std::byte>(), memory};
  }
  onward = {reinterpret_cast<std::byte*>(rows), memory};
}

}  // namespace plait
