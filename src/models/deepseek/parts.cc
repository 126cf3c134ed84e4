#include "models/deepseek/parts.h"

#include "base/format.h"

namespace plait::deepseek {

Matrix Parts::microscaled(std::span<const Module> modules, int cols, const MatrixUse& use) const {
  std::vector<WeightRows> stack;
  for (const auto& [name, rows, own_rows, own_cols] : modules) {
    WeightRows& part = stack.emplace_back(builder.linear(name, rows, cols, Precision::kAsStored));
    const WeightFormat format = part.shape.format;
    if (format != WeightFormat::kFP8Tile && format != WeightFormat::kMXFP4) {
      throw ConfigError(
          str("Tensor {} is {}, where Plait needs FP8 or FP4 with E8M0 scales. Use a release in "
              "the model's published formats.",
              part.name, name_of(format)));
    }
    part.shape.microscaled = true;
    part.shape.input = {};
    if (own_rows) part = part.slice(own_rows->first, own_rows->count);
    if (own_cols) part = part.columns(own_cols->first, own_cols->count);
  }
  return builder.matrix(stack, use);
}

Matrix Parts::plain(std::span<const Module> modules, int cols, const MatrixUse& use) const {
  std::vector<WeightRows> stack;
  for (const Module& module : modules) {
    stack.push_back(builder.linear(module.name, module.rows, cols, Precision::kFull));
  }
  return builder.matrix(stack, use);
}

}  // namespace plait::deepseek
