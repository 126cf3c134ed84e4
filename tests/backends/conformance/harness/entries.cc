#include "backends/conformance/harness/entries.h"

#include <algorithm>
#include <cmath>

#include "base/format.h"
#include "ops/dummy.h"

namespace plait::conformance {
namespace {

StageSize size_for(const PlacedRows::Layout& layout) {
  int end = 0;
  for (const int position : layout.generating) end = std::max(end, position + 1);
  for (const PositionRange& prompt : layout.prompts) end = std::max(end, prompt.end);
  return {.slots = static_cast<int>(layout.generating.size() + layout.prompts.size()),
          .max_tokens = end + 1};
}

float awkward_value(uint64_t group_key, int index) {
  const float unit = dummy_unit(group_key, index);
  const float power = std::ldexp(1.0F, random_below(group_key, 100, 8) - 5);
  switch (random_below(group_key, 101, 8)) {
    case 0:
      return 0;
    case 1:
      return unit * power * 1e-3F;
    case 2:
      return std::ldexp(unit, -random_below(group_key, 200 + index, 20));
    case 3:
      return power * (index % 16 == 5 ? kE2M1Max : std::round(unit * 24) / 4);
    case 4:
      return power / 64 * (index == 9 ? -kE4M3Max : std::round(unit * 56) * 8);
    default:
      return unit * power * 1.3F;
  }
}

}  // namespace

const float* frequencies(Rig& rig, bool turns) {
  std::vector<float> values(kTurnedPairs);
  for (int i = 0; turns && i < kTurnedPairs; ++i) {
    values[i] = static_cast<float>(std::pow(1e3, -1.0 * i / kTurnedPairs));
  }
  return rig.constant(values);
}

Norm random_norm(Rig& rig, uint64_t seed, int width, float size) {
  return {rig.constant(random_floats(seed, width, size / 2, size * 1.5F)), 0.05F};
}

Grid awkward_values(uint64_t seed, int rows, int cols) {
  Grid grid(DType::kBF16, rows, cols);
  for (int row = 0; row < rows; ++row) {
    for (int col = 0; col < cols; ++col) {
      const uint64_t key = keyed_bits(keyed_bits(seed, row), col / kMicroGroup);
      grid.set(row, col, awkward_value(key, col % kMicroGroup));
    }
  }
  return grid;
}

void choose_randomly(Grid& chosen, int row, uint64_t seed, int count, bool takes_last) {
  const int kept = std::min(count, chosen.cols());
  for (int i = 0; i < kept; ++i) {
    const auto first = static_cast<int>(int64_t{i} * count / kept);
    const auto end = static_cast<int>(int64_t{i + 1} * count / kept);
    chosen.set(row, i,
               takes_last && end == count ? count - 1 : first + random_below(seed, i, end - first));
  }
  for (int i = kept; i < chosen.cols(); ++i) chosen.set(row, i, kNoEntry);
}

Scenario entry_edges(int longest) {
  return {{{1, 20}, {63, 6}, {64, 5}, {longest, 9}, {65, 4}, {130, 40}},
          {{.name = "together, with whole prompts"},
           {.name = "alone, in chunks of 128, replaying all",
            .chunk = 128,
            .replay = Schedule::kAll,
            .concurrency = 1},
           {.name = "staggered and padded, in chunks of 64",
            .chunk = 64,
            .staggered = true,
            .padded = true},
           {.name = "together, in chunks of 192, replaying 3, with snapshots",
            .chunk = 192,
            .replay = 3,
            .snapshots = {64, 256}}}};
}

Scenario withdrawing(int drafts) {
  Scenario scenario = speculating(drafts);
  scenario.schedules.push_back(
      {.name = "with drafts withdrawn", .padded = true, .drafts = drafts, .withdraws = true});
  return scenario;
}

PlacedRows::PlacedRows(Rig& rig, const Layout& layout)
    : stage_(rig, size_for(layout)), padding_(layout.padding), positions_(layout.generating) {
  int slot = 0;
  for (const int& position : layout.generating) {
    rig.device().copy(stage_.slots().lengths + slot, &position, sizeof(position));
    stage_.writer().add_generating(slot++, 1, true);
  }
  for (const auto& [first, end] : layout.prompts) {
    stage_.writer().add_prompt(slot++, first, end - first, false);
    for (int position = first; position < end; ++position) positions_.push_back(position);
  }
  positions_.insert(positions_.end(), padding_, -1);
}

RowNamer PlacedRows::namer() const {
  return [positions = positions_](int row) { return str("{}@{}", row, positions[row]); };
}

void PlacedRows::run(const std::function<void()>& ops) {
  stage_.run_step(ops, padding_, padding_ > 0 ? Launch::kFromGraph : Launch::kDirect);
}

void for_each_slab(const Batch& batch, int most, const std::function<void(int, int)>& work) {
  int first = 0;
  for (const int end : {batch.shape.generating_rows, batch.shape.rows}) {
    while (first < end) {
      const int rows = std::min(most, end - first);
      work(first, rows);
      first += rows;
    }
  }
}

}  // namespace plait::conformance
