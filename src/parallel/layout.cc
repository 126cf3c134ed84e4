#include "parallel/layout.h"

#include <bit>

#include "base/error.h"
#include "base/format.h"
#include "ops/state.h"

namespace plait {

Members Layout::members(Axis axis, int rank) const {
  if (axis == Axis::kPipeline)
    return {rank - rank % replica_ranks() + rank % tensor, pipeline, tensor};
  const int size = axis == Axis::kTensor ? tensor : context;
  return {rank - rank % size, size};
}

void check(const Layout& layout) {
  if (const int64_t ranks = int64_t{layout.tensor} * layout.pipeline * layout.data;
      ranks > kMostRanks) {
    throw ConfigError(
        str("The parallel sizes multiply to {} ranks. Use at most {}.", ranks, kMostRanks));
  }
  if (layout.tensor % layout.context != 0 || !std::has_single_bit<unsigned>(layout.context)) {
    throw ConfigError(
        str("--decode-context-parallel-size {} adds no ranks, but splits the cache among those of "
            "--tensor-parallel-size {}. Use a power of two that divides that.",
            layout.context, layout.tensor));
  }
  if (layout.context == 1 && layout.interleave != 1) {
    throw ConfigError(
        "--cp-kv-cache-interleave-size needs a --decode-context-parallel-size above 1. Add that, "
        "or drop the flag.");
  }
  if (kPageTokens % (layout.interleave * layout.context) != 0) {
    throw ConfigError(
        str("--cp-kv-cache-interleave-size {} times --decode-context-parallel-size {} must divide "
            "a page of {} tokens. Use powers of two whose product is at most that.",
            layout.interleave, layout.context, kPageTokens));
  }
}

std::string describe(const Layout& layout) {
  std::string text;
  const auto add = [&](const char* name, int size) {
    if (size > 1) text += str("{}{}{}", text.empty() ? "" : ", ", name, size);
  };
  add("TP", layout.tensor);
  add("EP", layout.whole_experts ? layout.tensor : 1);
  add("DCP", layout.context);
  add("PP", layout.pipeline);
  add("DP", layout.data);
  return text;
}

}  // namespace plait
