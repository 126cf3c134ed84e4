#include "backends/cpu/tiles.h"

#include <algorithm>

namespace plait::cpu {

Tiles::Tiles(const TileKernel& kernel, Scratch::Scope& scope, int rows, int cols, int groups)
    : kernel_(&kernel),
      rows_(rows),
      cols_(cols),
      groups_(groups),
      row_bytes_(round_up(cols, kernel.step) * kernel.element_bytes) {
  data_ = scope.take_array<std::byte>(rows * row_bytes_ + kTileSlackBytes);
  if (groups > 0) scales_ = scope.take_array<float>(int64_t{rows} * groups);
}

Tiles Tiles::row_range(int first, int count) const {
  Tiles range = *this;
  range.data_ += first * row_bytes_;
  range.scales_ += int64_t{first} * groups_;
  range.rows_ = count;
  return range;
}

Tiles::Tile Tiles::tile(int row) const {
  const Tiles range = row_range(row, std::min(kernel_->rows, rows_ - row));
  return {range.data_, range.scales_, range.rows_, kernel_->element_bytes};
}

void Tiles::set_row(int row, InputRow x) const {
  const int r = row % kernel_->rows;
  const Tile to = tile(row - r);
  kernel_->pack_row(x.values, cols_, to.data, to.rows, r);
  for (int group = 0; group < groups_; ++group) to.scales[group * to.rows + r] = x.scales[group];
}

}  // namespace plait::cpu
