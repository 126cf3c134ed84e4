#include "backends/cpu/tiles.h"

#include <algorithm>
#include <array>

namespace plait::cpu {

Tiles::Tiles(const Kernels& kernels, Scratch::Scope& scope, int rows, int cols, WeightFormat format)
    : kernels_(&kernels),
      rows_(rows),
      cols_(cols),
      groups_(format == WeightFormat::kFP8Block ? ceil_div(cols, kScaleBlock) : 0) {
  data_ = scope.take_array<std::byte>(int64_t{rows} * cols * kernels.tile_element_bytes);
  scales_ = scope.take_array<float>(int64_t{rows} * groups_);
}

Tiles Tiles::row_range(int first, int count) const {
  Tiles range = *this;
  range.data_ += int64_t{first} * cols_ * kernels_->tile_element_bytes;
  range.scales_ += int64_t{first} * groups_;
  range.rows_ = count;
  return range;
}

Tiles::Tile Tiles::tile(int row) const {
  const Tiles range = row_range(row, std::min(kernels_->tile_rows, rows_ - row));
  return {range.data_, range.scales_, range.rows_, kernels_->tile_element_bytes};
}

void Tiles::set_row(int row, const uint16_t* x) const {
  const int r = row % kernels_->tile_rows;
  const Tile to = tile(row - r);
  if (groups_ == 0) kernels_->pack_row(x, cols_, to.data, to.rows, r);
  for (int group = 0; group < groups_; ++group) {
    const int k = group * kScaleBlock;
    const int depth = std::min(kScaleBlock, cols_ - k);
    std::array<uint16_t, kScaleBlock> quantised;
    to.scales[group * to.rows + r] = kernels_->quantize(x + k, depth, quantised.data());
    kernels_->pack_row(quantised.data(), depth, to.from(k), to.rows, r);
  }
}

}  // namespace plait::cpu
