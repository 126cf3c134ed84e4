// One launch of products: which rows meet which matrix, and what becomes of the sums.
#pragma once

#include <optional>

#include "backends/xpu/sycl/products/inputs.h"
#include "backends/xpu/sycl/products/panels.h"

namespace plait::xpu {

// Up to a Height of rows that meet the same matrix.
struct Tile {
  int32_t matrix = 0;
  int32_t first = 0;
  int32_t count = 0;

  Tile cut(int skipped, int most) const {
    return {matrix, first + skipped, std::min(count - skipped, most)};
  }
};

// The experts of all rows' slots, which are numbered row by row.
struct Choices {
  static constexpr int kNone = -1;

  Tensor ids;
  ExpertRange held;
  int slots = 1;  // Of a row. One more than it has ids if the shared expert is among them.

  // Among those held, after which comes the shared one.
  int matrix(int slot) const {
    if (slot % slots == ids.cols) return held.count;
    const int id = ids.row<int32_t>(slot / slots)[slot % slots];
    return held.holds(id) ? id - held.first : kNone;
  }
};

struct Tiling {
  Height height = Height::kLone;
  int rows = 0;                    // Of the output.
  int tiles = 0;                   // At most.
  Choices choices;                 // For experts. Unless they are sorted, each slot is a tile.
  const Tile* sorted = nullptr;    // [tiles]
  const int32_t* order = nullptr;  // The output rows that those count.

  static Tiling dense(int rows, int cols) {
    const Height height = rows == 1 && cols <= kMostLoneCols ? Height::kLone
                          : rows <= 32                       ? Height::kNarrow
                                                             : Height::kWide;
    return {height, rows, ceil_div(rows, static_cast<int>(height))};
  }

  Tile tile(int index) const {
    if (index >= tiles) return {};
    if (sorted != nullptr) return sorted[index];
    if (!choices.ids.empty()) {
      const int matrix = choices.matrix(index);
      return {matrix, index, matrix == Choices::kNone ? 0 : 1};
    }
    const int first = index * static_cast<int>(height);
    return {0, first, std::min(rows - first, static_cast<int>(height))};
  }

  // A tile that is not full repeats its last row.
  int row(const Tile& tile, int i) const {
    const int place = tile.first + std::min(i, tile.count - 1);
    return order != nullptr ? order[place] : place;
  }
};

struct Bank {
  Panels panels;
  const float* bias = nullptr;
};

struct Product {
  MatrixShape shape;
  Bank bank;
  Bank shared;  // Matrix number shape.count, if a tile names it.
  Input input;
  int outputs_per_input = 1;  // Output row r takes input row r / outputs_per_input.
  Tiling tiling;
  std::optional<ExpertActivation> activation;
  Tensor out;
  bool accumulate = false;
};

void multiply(Queue& queue, const Product& product);
void multiply_on_matrix_engines(Queue& queue, const Product& product);

// One matrix, for all rows.
void project(Queue& queue, Inputs& inputs, const Projection& projection, bool accumulate = false);

}  // namespace plait::xpu
