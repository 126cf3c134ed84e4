#include "models/layers/projections.h"

#include <algorithm>

#include "base/error.h"

namespace plait {
namespace {

struct Stacked {
  ProjectionSource merged;
  int rows = 0;

  // Rows that share FP8 scales must stay a block of their own.
  bool at_block_edge() const {
    return merged.parts.empty() || merged.parts.front().shape.format != WeightFormat::kFP8Block ||
           rows % kScaleBlock == 0;
  }

  bool accepts(const ProjectionSource& source) const {
    return at_block_edge() && can_stack(source.parts.front().shape, merged.parts.front().shape) &&
           source.bias.empty() == merged.bias.empty();
  }

  void add(const ProjectionSource& source) {
    for (const WeightRows& part : source.parts) {
      PLAIT_CHECK(at_block_edge(), part.name);  // WeightRows::slice refuses what would break this.
      merged.parts.push_back(part);
      rows += part.shape.rows;
    }
    merged.bias.insert(merged.bias.end(), source.bias.begin(), source.bias.end());
  }
};

}  // namespace

ProjectionSource ProjectionSource::of(ModelBuilder& builder, const std::string& module, int rows,
                                      int cols, Range own, bool bias) {
  return {{builder.linear(module, rows, cols).slice(own.first, own.count)},
          own.of(builder.bias(module, rows, bias))};
}

InputProjection::InputProjection(ModelBuilder& builder, Norm norm,
                                 std::span<const ProjectionSource> sources)
    : norm_(norm) {
  PLAIT_CHECK(sources.size() <= kMaxOutputs);
  std::vector<Stacked> groups;
  for (const ProjectionSource& source : sources) {
    auto group = std::ranges::find_if(groups, [&](const Stacked& g) { return g.accepts(source); });
    if (group == groups.end()) group = groups.emplace(group);
    const int first = group->rows;
    group->add(source);
    places_.push_back({static_cast<size_t>(group - groups.begin()), first, group->rows - first});
  }
  for (const Stacked& group : groups) {
    matrices_.push_back({builder.matrix(group.merged.parts), builder.floats(group.merged.bias)});
  }
}

std::array<Tensor, InputProjection::kMaxOutputs> InputProjection::apply(
    Backend& backend, Scratch::Scope& scope, Tensor x, std::optional<Norm> norm) const {
  std::array<Projection, kMaxOutputs> projections;
  for (size_t i = 0; i < matrices_.size(); ++i) {
    const auto& [weight, bias] = matrices_[i];
    projections[i] = {&weight, bias, scope.take(x.rows, weight.shape.rows)};
  }
  const std::span used(projections.data(), matrices_.size());
  if (norm) {
    backend.norm_linear({.x = x, .norm = *norm, .projections = used});
  } else {
    for (const Projection& projection : used) backend.linear({.x = x, .projection = projection});
  }

  std::array<Tensor, kMaxOutputs> outputs;
  for (size_t i = 0; i < places_.size(); ++i) {
    const auto& [matrix, first, count] = places_[i];
    outputs[i] = projections[matrix].out.col_range(first, count);
  }
  return outputs;
}

OutputProjection::OutputProjection(ModelBuilder& builder, const std::string& module, int cols,
                                   Range own, bool bias)
    : group_(builder.shard().tensor),
      weight_(builder.matrix(std::array{builder.writer(module, cols).columns(own.first, own.count)},
                             {.adds_to_residual = true})),
      bias_(builder.floats(builder.bias(module, builder.config().hidden, bias && own.first == 0))) {
}

void OutputProjection::apply(Backend& backend, Tensor x, Tensor out, bool accumulate) const {
  if (group_.size == 1) return backend.linear({x, {&weight_, bias_, out}, accumulate});
  auto scope = backend.scratch().scope();
  const Tensor part = scope.take(out.rows, out.cols);
  backend.linear({x, {&weight_, bias_, part}});
  backend.all_reduce({group_, part, out, accumulate});
}

}  // namespace plait
