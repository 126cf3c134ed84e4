#include "trace/values/filter.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <ranges>

#include "base/error.h"
#include "trace/place.h"

namespace plait::trace {
namespace {

std::vector<std::string> split(std::string_view text, std::string_view separator = ",") {
  std::vector<std::string> items;
  for (const auto item : std::views::split(text, separator))
    items.emplace_back(item.begin(), item.end());
  if (items.empty()) items.emplace_back();
  return items;
}

}  // namespace

void NumberSet::add(std::string_view range) {
  const auto refuse = [] { throw Error("numbers and ranges such as 0-3,7,20-"); };
  const auto number = [&](std::string_view digits) {
    int64_t value = -1;
    const char* begin = digits.data();
    const char* end = begin + digits.size();
    if (std::from_chars(begin, end, value).ptr != end || value < 0) refuse();
    return value;
  };
  const size_t dash = range.find('-');
  const int64_t first = number(range.substr(0, dash));
  const int64_t last = dash == std::string_view::npos ? first
                       : dash + 1 == range.size()     ? std::numeric_limits<int64_t>::max()
                                                      : number(range.substr(dash + 1));
  if (last < first) refuse();
  ranges_.emplace_back(first, last);
}

NumberSet NumberSet::parse(std::string_view text) {
  NumberSet set;
  for (const std::string& item : split(text)) set.add(item);
  return set;
}

NumberSet NumberSet::parse_layers(std::string_view text) {
  NumberSet set;
  for (const std::string& item : split(text)) {
    const int end = item == layer_name(kHeadLayer) ? kHeadLayer : kEmbeddingLayer;
    item == layer_name(end) ? void(set.ranges_.emplace_back(end, end)) : set.add(item);
  }
  return set;
}

bool NumberSet::has(int64_t number) const {
  return all() || std::ranges::any_of(ranges_, [&](const auto& range) {
           return number >= range.first && number <= range.second;
         });
}

int64_t NumberSet::last_start() const {
  int64_t last = -1;
  for (const auto& range : ranges_) {
    if (range.first != kHeadLayer) last = std::max(last, range.first);
  }
  return last;
}

NameList NameList::parse(std::string_view text, std::string_view known) {
  const NameList choices{split(known, ", ")};
  NameList list{split(text)};
  for (const std::string& name : list.names) {
    if (name.empty()) throw Error("names, apart by commas");
    if (!known.empty() && !choices.lists(name)) throw Error(str("some of {}", known));
  }
  return list;
}

bool NameList::lists(std::string_view name) const { return std::ranges::count(names, name) > 0; }

}  // namespace plait::trace
