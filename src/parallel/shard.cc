#include "parallel/shard.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "base/error.h"
#include "base/format.h"

namespace plait {

Shard Shard::of(const Layout& layout, int rank, const Transports& transports) {
  const auto group = [&](Axis axis) {
    const Members members = layout.members(axis, rank);
    return Group{members.size, members.place_of(rank), transports.at(static_cast<size_t>(axis))};
  };
  return {group(Axis::kTensor), group(Axis::kContext), group(Axis::kPipeline), layout.interleave,
          layout.whole_experts};
}

Deal Shard::deal() const {
  return {std::countr_zero<unsigned>(context.size), std::countr_zero<unsigned>(interleave),
          context.rank};
}

Range Shard::equal(int count, std::string_view what) const {
  if (count % tensor.size != 0)
    throw ConfigError(str("Its {} {} do not split among {} ranks.", count, what, tensor.size));
  return Range{tensor.rank, 1}.times(count / tensor.size);
}

std::optional<Range> Shard::cut(int width, int granule) const {
  const int blocks = ceil_div(width, granule);
  if (blocks < tensor.size) return std::nullopt;
  const auto start_of = [&](int rank) {
    return std::min(width, blocks * rank / tensor.size * granule);
  };
  return Range{start_of(tensor.rank), start_of(tensor.rank + 1) - start_of(tensor.rank)};
}

HeadShare Shard::heads(const AttentionShape& shape) const {
  const Range own = equal(shape.heads, "attention heads");
  const int copies = tensor.size % shape.kv_heads == 0 ? tensor.size / shape.kv_heads : 1;
  if (copies % context.size != 0) {
    throw ConfigError(str(
        "Only ranks with the same KV head can split its positions, and each of its {} is on {}.",
        shape.kv_heads, copies));
  }
  if (context.size > 1 && shape.head_dim % 16 != 0) {
    throw ConfigError(
        str("Splitting positions needs a head_dim that is a multiple of 16, and its is {}.",
            shape.head_dim));
  }
  return {own, copies > 1 ? Range{tensor.rank / copies, 1} : equal(shape.kv_heads, "KV heads")};
}

ExpertShare Shard::experts(int count, int width, int granule) const {
  if (tensor.size == 1) return {{0, count}, {0, width}};
  if (!whole_experts && width % (granule * tensor.size) == 0)
    return {{0, count}, equal(width, "columns of an expert")};
  if (const std::optional<Range> own = cut(count, 1)) return {*own, {0, width}};
  throw ConfigError(str("Its {} experts do not split among {} ranks.", count, tensor.size));
}

Range Shard::layers(int count, std::span<const int> starts) const {
  if (std::ssize(starts) + 1 < pipeline.size) {
    throw ConfigError(
        str("Its {} layers can be cut into at most {} stages.", count, starts.size() + 1));
  }
  int first = 0;
  for (int stage = 0; stage + 1 < pipeline.size; ++stage) {
    // The first stage has the head and the drafter too, so later ones take what is left over.
    const int stages_left = pipeline.size - stage;
    const int ideal = first + (count - first) / stages_left;
    const auto open = starts.first(starts.size() - (stages_left - 2));
    const auto end =
        std::ranges::min_element(open, {}, [&](int at) { return std::abs(at - ideal); });
    if (stage == pipeline.rank) return {first, *end - first};
    first = *end;
    starts = starts.subspan(end - open.begin() + 1);
  }
  return {first, count - first};
}

}  // namespace plait
