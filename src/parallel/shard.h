// One rank's share of a model. Layers ask it which heads, columns, experts and tokens are theirs.
// The default is the whole model. Each method throws ConfigError for what it cannot divide.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "ops/attention.h"
#include "parallel/layout.h"

namespace plait {

struct Range {
  int first = 0;
  int count = 0;

  int end() const { return first + count; }
  bool holds(int index) const { return index >= first && index < end(); }
  // Of the elements, if each of its items has so many.
  Range times(int each) const { return {first * each, count * each}; }

  // Empty values, such as an absent bias, stay so.
  template <typename T>
  std::vector<T> of(const std::vector<T>& values) const {
    if (values.empty()) return {};
    return {values.begin() + first, values.begin() + end()};
  }

  bool operator==(const Range&) const = default;
};

struct HeadShare {
  Range heads;
  Range kv_heads;  // With fewer than ranks, each is on several.
};

// Either all experts and a part of their width, or some experts whole.
struct ExpertShare {
  Range experts;
  Range width;
};

struct Shard {
  Group tensor;
  Group context;
  Group pipeline;
  int interleave = 1;
  bool whole_experts = false;

  static Shard of(const Layout& layout, int rank, const Transports& transports = {});

  bool first_stage() const { return pipeline.rank == 0; }
  Deal deal() const;

  // An equal share of `count` things, which `what` names for people.
  Range equal(int count, std::string_view what) const;
  // Of a width that may be cut only at multiples of `granule`. Shares may differ by one of those.
  // Nothing if some rank would get none.
  std::optional<Range> cut(int width, int granule) const;
  HeadShare heads(const AttentionShape& shape) const;
  ExpertShare experts(int count, int width, int granule) const;
  // The stage's layers, as nearly equal as they can be if stages may begin only at `starts`. Those
  // ascend, and leave out layer 0.
  Range layers(int count, std::span<const int> starts) const;
};

}  // namespace plait
