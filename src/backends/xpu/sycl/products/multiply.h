// The kernels of a Product, for either kind of engine. Contract: ops/linear.h.
//
// Work      A sub-group multiplies a tile by two panels: 32 outputs, or the gate and up rows of 16.
//           With few rows, a work-group's sub-groups take a block of 128 columns each, so that even
//           a small matrix keeps enough loads in flight. With many, each takes all the columns, and
//           neighbours share rows and panels through the L1 cache.
// Order     Each block is summed from zero, step by step. The blocks' sums, times their scales if
//           they have any, are added first to last. Neither the height nor the tile affects that.
// Roofline  Up to a narrow tile's rows, each weight is read once, and memory is the limit.
#pragma once

#include <numbers>

#include "backends/xpu/sycl/products/product.h"

namespace plait::xpu {

// One sub-group's share of a product.
template <typename Engine, Elements kElements, int kTileRows>
class TileProduct {
 public:
  static constexpr int kRows = kTileRows;
  using Sum = std::conditional_t<kElements == Elements::kInt8, int32_t, float>;
  using Pair = std::array<Sum, 2>;

  TileProduct(Thread thread, const Product& product, const Prepared& input, const Tile& tile,
              int pair)
      : thread_(thread), product_(product), input_(input), tile_(tile) {
    const MatrixShape& shape = product.shape;
    const bool shared = tile.matrix == shape.count;
    const int matrix = shared ? 0 : tile.matrix;
    panels_ = shared ? product.shared.panels : product.bank.panels;
    bias_ = shared ? product.shared.bias : product.bank.bias;
    if (bias_ != nullptr) bias_ += matrix * shape.rows;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      sections_[side] = shape.gated ? 2 * matrix + side : matrix;
      firsts_[side] = (shape.gated ? pair : 2 * pair + side) * kLanes;
    }
    const Tensor& values = input.values;
    const auto row_chunks = static_cast<uint32_t>(values.stride * size_of(values.dtype) / 16);
#pragma unroll
    for (int i = 0; i < kRows; ++i) inputs_[i] = input_row(i) * row_chunks;
  }

  int blocks() const { return panels_.row_blocks; }

  // Unscaled.
  void add_block(int block, Sums<Sum, kRows, 2>& sums) const {
    constexpr int kSteps = kScaleBlock / kStep;
    const int end = std::min((block + 1) * kSteps, ceil_div(product_.shape.cols, kStep));
#pragma unroll 1
    for (int step = block * kSteps; step < end; ++step) add_step(step, sums);
  }

  // For row i, with the unscaled sums of the next block.
  void fold(int i, int block, const Pair& sums, Pair& totals) const {
    if constexpr (kElements == Elements::kE4M3 || kElements == Elements::kE5M2) {
      if (product_.shape.format == WeightFormat::kFP8Block) {
        const float input = input_scale(i, block);
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          const float scale = input * panels_.block_scales(sections_[side], firsts_[side])[block];
          totals[side] = sycl::fma(sums[side], scale, totals[side]);
        }
        return;
      }
    }
    totals = {totals[0] + sums[0], totals[1] + sums[1]};
  }

  void finish(int i, const Pair& totals) const {
    const int row = product_.tiling.row(tile_, i);
    const std::array y{output(i, 0, totals[0]), output(i, 1, totals[1])};
    if (product_.shape.gated) {
      const float gate = product_.activation == ExpertActivation::kGELU
                             ? y[0] * sycl::erfc(-y[0] / std::numbers::sqrt2_v<float>) / 2
                             : silu(y[0]);
      return write(row, firsts_[0], gate * y[1]);
    }
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float positive = sycl::fmax(y[side], 0.0F);
      write(row, firsts_[side], product_.activation ? positive * positive : y[side]);
    }
  }

 private:
  int input_row(int i) const { return product_.tiling.row(tile_, i) / product_.outputs_per_input; }

  float input_scale(int i, int block) const {
    const Tensor& scales = input_.scales;
    return scales.empty()
               ? 1
               : static_cast<const float*>(scales.data)[input_row(i) * scales.stride + block];
  }

  const uint32_t* panel(int side) const { return panels_.panel(sections_[side], firsts_[side]); }

  void add_step(int step, Sums<Sum, kRows, 2>& sums) const {
    constexpr int kHalves = kElements == Elements::kInt8 ? 1 : 2;
    const uint16_t* first =
        static_cast<const uint16_t*>(input_.values.data) + step * kHalves * kLanes;
    std::array<Left<kRows>, kHalves> left;
    if constexpr (kRows == 1) {  // In local memory.
#pragma unroll
      for (int half = 0; half < kHalves; ++half)
        left[half][0] = first[half * kLanes + thread_.lane()];
    } else {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const auto halves = thread_.read_striped<kHalves>(first + size_t{8} * inputs_[i]);
#pragma unroll
        for (int half = 0; half < kHalves; ++half) left[half][i] = halves[half];
      }
    }
    if constexpr (kElements == Elements::kInt8) {
      const auto read = [&](int side) {
        return thread_.read_striped<8>(panel(side) + step * 8 * kLanes);
      };
      Engine::multiply(thread_, left[0], std::array{read(0), read(1)}, sums);
    } else {
      const std::array right{read_step<kElements>(thread_, panel(0), step),
                             read_step<kElements>(thread_, panel(1), step)};
      Engine::multiply(thread_, left[0], std::array{right[0][0], right[1][0]}, sums);
      Engine::multiply(thread_, left[1], std::array{right[0][1], right[1][1]}, sums);
    }
  }

  // With its row's scales and its bias.
  float output(int i, int side, Sum total) const {
    const MatrixShape& shape = product_.shape;
    const int n = firsts_[side] + thread_.lane();
    if constexpr (kElements == Elements::kInt8) {
      if (shape.input.zero != 0) total -= shape.input.zero * panels_.row_sum(sections_[side], n);
    }
    auto y = static_cast<float>(total);
    if (has_row_scales(shape.format))
      y *= input_scale(i, 0) * panels_.row_scale(sections_[side], n);
    if (bias_ != nullptr && n < shape.section_rows())
      y += bias_[(shape.gated ? side * shape.section_rows() : 0) + n];
    return y;
  }

  void write(int row, int first, float y) const {
    const Tensor& out = product_.out;
    const int n = first + thread_.lane();
    if (n >= out.cols) return;
    if (out.dtype == DType::kF32) {
      out.row<float>(row)[n] = y;
    } else {
      uint16_t& bits = out.row<uint16_t>(row)[n];
      bits = float_to_bf16(product_.accumulate ? bf16_to_float(bits) + y : y);
    }
  }

  Thread thread_;
  const Product& product_;
  const Prepared& input_;
  Tile tile_;
  Panels panels_;
  const float* bias_;
  std::array<int, 2> sections_;
  std::array<int, 2> firsts_;           // The panels' first rows.
  std::array<uint32_t, kRows> inputs_;  // Where the rows start, in units of 16 bytes.
};

// The sums of so many sub-groups, in local memory.
template <typename Share, int kSubGroups>
struct LocalSums {
  void put(Thread thread, const Sums<typename Share::Sum, Share::kRows, 2>& sums) {
#pragma unroll
    for (int i = 0; i < 2 * Share::kRows; ++i)
      values[thread.sub_group()][i][thread.lane()] = sums[i % 2][i / 2];
  }

  Share::Pair get(Thread thread, int sub_group, int row) const {
    return {values[sub_group][2 * row][thread.lane()],
            values[sub_group][2 * row + 1][thread.lane()]};
  }

  std::array<Sums<typename Share::Sum, kLanes, 2 * Share::kRows>, kSubGroups> values;
};

inline int pairs_of(const MatrixShape& shape) {
  return ceil_div(shape.section_rows(), shape.gated ? kLanes : 2 * kLanes);
}

// The tile's one row, with a stride of 0.
[[gnu::always_inline]] inline Prepared prepare_locally(Thread thread, const Product& product,
                                                       const Tile& tile) {
  auto& values = thread.local<std::array<Chunk<uint16_t>, kMostLoneCols / 8>>();
  auto& scales = thread.local<std::array<float, kMostLoneCols / kScaleBlock>>();
  Preparing work = product.input.source;
  const Prepared row = work.aim_at(product.shape, [&](int cols, DType dtype) {
    return dtype == DType::kF32 ? Tensor{scales.data(), dtype, 1, cols}
                                : Tensor{values.data(), dtype, 1, cols};
  });
  work.run(thread, tile.first / product.outputs_per_input);
  thread.barrier();
  return row;
}

// In each round, every sub-group sums a block, and then sub-group i folds those of row i.
template <typename Share>
void launch_by_blocks(Queue& queue, const Product& product) {
  const int blocks = product.bank.panels.row_blocks;
  const int sub_groups = std::max(Share::kRows, sub_groups_for(product.shape.cols));
  queue.launch({product.tiling.tiles, pairs_of(product.shape)}, sub_groups, [=](Thread thread) {
    auto& local = thread.local<LocalSums<Share, kMostSubGroups>>();
    const Tile tile = product.tiling.tile(thread.x());
    if (tile.count == 0) return;
    Prepared input = product.input.prepared;
    if constexpr (Share::kRows == 1) input = prepare_locally(thread, product, tile);
    const Share share(thread, product, input, tile, thread.y());
    const int own = thread.sub_group();
    typename Share::Pair totals{};
    for (int first = 0; first < blocks; first += sub_groups) {
      Sums<typename Share::Sum, Share::kRows, 2> sums{};
      share.add_block(first + own, sums);
      if (first > 0) thread.barrier();
      local.put(thread, sums);
      thread.barrier();
      for (int i = 0; own < tile.count && i < std::min(sub_groups, blocks - first); ++i)
        share.fold(own, first + i, local.get(thread, i, own), totals);
    }
    if (own < tile.count) share.finish(own, totals);
  });
}

// A wide tile is cut up for an engine that takes fewer rows.
template <typename Share, typename... Properties>
void launch_by_tiles(Queue& queue, const Product& product, Properties... properties) {
  constexpr int kCuts = static_cast<int>(Height::kWide) / Share::kRows;
  constexpr int kTiles = 2;
  constexpr int kPairs = 4;
  const int pairs = pairs_of(product.shape);
  const auto kernel = [=](Thread thread) {
    auto& local = thread.local<LocalSums<Share, kTiles * kPairs>>();
    const int index = thread.x() * kTiles + thread.sub_group() / kPairs;
    const Tile tile =
        product.tiling.tile(index / kCuts).cut(index % kCuts * Share::kRows, Share::kRows);
    const int pair = thread.y() * kPairs + thread.sub_group() % kPairs;
    if (tile.count <= 0 || pair >= pairs) return;
    const Share share(thread, product, product.input.prepared, tile, pair);
    Sums<typename Share::Sum, Share::kRows, 2> totals{};
    for (int block = 0; block < share.blocks(); ++block) {
      if constexpr (std::is_integral_v<typename Share::Sum>) {
        share.add_block(block, totals);
      } else {
        Sums<float, Share::kRows, 2> sums{};
        share.add_block(block, sums);
#pragma unroll
        for (int i = 0; i < Share::kRows; ++i) {
          std::array row{totals[0][i], totals[1][i]};
          share.fold(i, block, {sums[0][i], sums[1][i]}, row);
          totals[0][i] = row[0];
          totals[1][i] = row[1];
        }
      }
    }
    // Registers cannot be indexed, and the ending is too long to repeat for each row.
    local.put(thread, totals);
    for (int i = 0; i < tile.count; ++i) share.finish(i, local.get(thread, thread.sub_group(), i));
  };
  queue.launch({ceil_div(product.tiling.tiles * kCuts, kTiles), ceil_div(pairs, kPairs)},
               kTiles * kPairs, kernel, properties...);
}

// `wide` are the properties of the kernels for many rows.
template <typename Engine, typename... Properties>
void launch_product(Queue& queue, const Product& product, Properties... wide) {
  const auto launch = [&]<Elements kElements>() {
    switch (product.tiling.height) {
      case Height::kLone:
        return launch_by_blocks<TileProduct<Engine, kElements, 1>>(queue, product);
      case Height::kNarrow:
        return launch_by_blocks<TileProduct<Engine, kElements, 8>>(queue, product);
      case Height::kWide:
        return launch_by_tiles<TileProduct<Engine, kElements, Engine::kMostRows>>(queue, product,
                                                                                  wide...);
    }
  };
  switch (elements_of(product.shape)) {
    case Elements::kBF16:
      return launch.template operator()<Elements::kBF16>();
    case Elements::kE4M3:
      return launch.template operator()<Elements::kE4M3>();
    case Elements::kE5M2:
      return launch.template operator()<Elements::kE5M2>();
    case Elements::kInt8:
      return launch.template operator()<Elements::kInt8>();
    case Elements::kWideInt8:
      return launch.template operator()<Elements::kWideInt8>();
  }
}

}  // namespace plait::xpu
