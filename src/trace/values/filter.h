// Which of a run's records a trace takes. An empty list or set stands for all.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace plait::trace {

class NumberSet {
 public:
  NumberSet() = default;
  // From a list such as "0-3,7,20-". Throws Error with what is expected.
  static NumberSet parse(std::string_view text);
  // That also takes "embedding" and "head".
  static NumberSet parse_layers(std::string_view text);

  bool all() const { return ranges_.empty(); }
  bool has(int64_t number) const;
  // Whether it is 0 to some number, or all.
  bool is_prefix() const { return all() || (ranges_.size() == 1 && ranges_[0].first == 0); }
  // The greatest number that begins a range, but for kHeadLayer. -1 if there is none.
  int64_t last_start() const;

 private:
  void add(std::string_view range);

  std::vector<std::pair<int64_t, int64_t>> ranges_;
};

struct NameList {
  std::vector<std::string> names;

  // Apart by commas. Throws Error with what is expected, if `known` lacks one and is not empty.
  static NameList parse(std::string_view text, std::string_view known = {});

  bool all() const { return names.empty(); }
  bool lists(std::string_view name) const;
  bool has(std::string_view name) const { return all() || lists(name); }
};

inline constexpr std::string_view kPhaseNames = "prefill, decode, draft";

struct TraceFilter {
  NameList requests;  // By label.
  NumberSet steps;
  // These choose among the ops' records alone.
  NumberSet layers;
  NameList ops;
  NameList phases;
  NumberSet ranks;
  NameList dumps;  // The ops whose tensors are also kept whole. Here, empty is none.
};

}  // namespace plait::trace
