// The sizes of step that are captured as graphs, and timed apart.
#pragma once

#include <algorithm>
#include <bit>
#include <vector>

namespace plait {

// 1, 2, 3, 4, 6, 8, 12, 16, … and `max_seqs`: under a third of a padded step is padding.
inline std::vector<int> graph_sizes(int max_seqs) {
  std::vector<int> sizes;
  for (int size = 1; size < max_seqs;) {
    sizes.push_back(size);
    size += std::max(1, static_cast<int>(std::bit_floor(static_cast<unsigned>(size))) / 2);
  }
  sizes.push_back(max_seqs);
  return sizes;
}

// 0, 1, 2, 3, 5, 7, 11, … and `most`, so that with its anchor a sequence has such a size.
inline std::vector<int> draft_depths(int most) {
  std::vector<int> depths = graph_sizes(most + 1);
  for (int& depth : depths) --depth;
  return depths;
}

}  // namespace plait
