#include "trace/reading/expert_load.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "base/error.h"
#include "trace/reading/reader.h"

namespace plait::trace {
namespace {

constexpr int kColumns = 16;
constexpr int kMostExperts = 1 << 20;

struct Load {
  int64_t tokens = 0;
  std::vector<int64_t> by_expert;
};

std::string describe(int layer, const Load& load) {
  const std::vector<int64_t>& counts = load.by_expert;
  const auto busiest = std::ranges::max_element(counts);
  const double mean =
      static_cast<double>(std::reduce(counts.begin(), counts.end())) / counts.size();
  std::string text =
      str("Layer {}: {} tokens reach {} of {} experts. Expert {} has {:.2f} times the mean", layer,
          load.tokens, counts.size() - std::ranges::count(counts, 0), counts.size(),
          busiest - counts.begin(), static_cast<double>(*busiest) / mean);
  for (size_t expert = 0; expert < counts.size(); ++expert) {
    if (expert % kColumns == 0) text += str("\n  {:>4}:", expert);
    text += str(" {:>5}", counts[expert]);
  }
  return text + '\n';
}

}  // namespace

std::string describe_expert_load(const std::filesystem::path& trace) {
  TraceReader reader(trace);
  std::map<int, Load> loads;
  std::map<std::pair<uint64_t, int>, int> ranks;  // Several route alike, and the first counts.
  reader.read([&](const std::string& type, const Json& record) {
    if (type != "op" || !record.contains("experts")) return;
    const int layer = layer_of(record);
    const int rows = reader.rows_that_count(record);
    const int rank = record.at("rank");
    if (rows == 0 || ranks.try_emplace({record.at("request"), layer}, rank).first->second != rank)
      return;
    Load& load = loads[layer];
    load.by_expert.resize(
        std::clamp(reader.header().at("shape").at("experts").get<int>(), 1, kMostExperts));
    load.tokens += rows;
    for (int row = 0; row < rows; ++row) {
      for (const size_t expert : record["experts"].at(row)) {
        if (expert >= load.by_expert.size()) throw Error(str("there is no expert {}", expert));
        ++load.by_expert[expert];
      }
    }
  });
  if (loads.empty()) {
    throw ConfigError(
        str("{} has no choice of experts. Trace a model that has some, with filters "
            "that keep the op moe or mx_experts.",
            reader.name()));
  }
  std::string text;
  for (const auto& [layer, load] : loads) text += describe(layer, load);
  return text;
}

}  // namespace plait::trace
