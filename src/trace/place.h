// Where in a step an op stands.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>

#include "base/format.h"
#include "ops/part.h"

namespace plait::trace {

// Beside the model's own layers, in the order of a pass.
inline constexpr int kEmbeddingLayer = -1;
inline constexpr int kHeadLayer = std::numeric_limits<int32_t>::max();

inline std::string layer_name(int layer) {
  return layer == kEmbeddingLayer ? "embedding" : layer == kHeadLayer ? "head" : str("{}", layer);
}

inline std::string describe_place(int position, int layer, std::string_view op) {
  return str("position {}, layer {}, op {}", position, layer_name(layer), op);
}

// Follows Backend::begin_part and begin_layer.
struct Place {
  StepPart::Kind part = StepPart::kModel;
  int layer = kEmbeddingLayer;
  int index = 0;  // Of the op, since either began.

  static Place start_of(StepPart::Kind part) {
    return {part, part == StepPart::kHead ? kHeadLayer : kEmbeddingLayer};
  }
  Place in_layer(int number) const { return {part, number}; }
};

}  // namespace plait::trace
