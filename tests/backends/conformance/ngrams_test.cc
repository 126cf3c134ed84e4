// The ops of ops/ngrams.h, against the formula of the rows.
#include <gtest/gtest.h>

#include "backends/conformance/harness/compare.h"
#include "backends/conformance/harness/stage.h"
#include "backends/conformance/harness/suite.h"
#include "base/format.h"
#include "base/hash.h"

namespace plait::conformance {
namespace {

constexpr int kVocabulary = 500;
constexpr int kMaxTokens = 1000;

struct Setup {
  int order = 0;
  int heads = 0;
  int width = 0;
  int tables = 0;
  bool rounds = false;
  int long_prompt = 700;
};

std::shared_ptr<const std::byte> make_bytes(size_t count, const std::function<int(size_t)>& value) {
  const auto bytes = std::make_shared<std::vector<std::byte>>(count);
  for (size_t i = 0; i < count; ++i) (*bytes)[i] = static_cast<std::byte>(value(i));
  return {bytes, bytes->data()};
}

// Some scales are so small that rounding changes their groups.
NgramLookup make_lookup(const Setup& setup) {
  NgramLookup lookup{setup.order, setup.heads, setup.width, {}, 7};
  for (int id = 0; id < kVocabulary; ++id) lookup.token_map.push_back(random_below(1, id, 300));
  for (int index = 0; index < setup.tables; ++index) {
    NgramTable& table = lookup.tables.emplace_back();
    for (int i = 0; i < setup.order; ++i)
      table.multipliers.push_back(keyed_bits(index, i) >> 17 | 1);
    uint64_t rows = 0;
    for (int column = 0; column < lookup.columns(); ++column) {
      table.offsets.push_back(rows);
      rows += table.primes.emplace_back(53 + 2 * column + 6 * index);
    }
    table.codes = make_bytes(rows * setup.width, [&](size_t i) {
      const int code = random_below(10 + index, i, 254);
      return code + (code >= 0x7f ? 1 : 0);
    });
    table.scales = make_bytes(rows * setup.width / kMicroGroup,
                              [&](size_t i) { return 100 + random_below(20 + index, i, 30); });
  }
  return lookup;
}

class Steps {
 public:
  Steps(Rig& rig, const NgramLookup& lookup, bool rounds, int slots)
      : rig_(rig),
        lookup_(lookup),
        rounds_(rounds),
        stage_(rig, {slots, kMaxTokens}),
        lengths_(slots) {
    for (int slot = 0; slot < slots; ++slot) {
      std::vector<int32_t>& history = histories_.emplace_back(kMaxTokens);
      for (int i = 0; i < kMaxTokens; ++i) history[i] = random_below(slot, i, kVocabulary);
      stage_.writer().patch(SlotTable::kTokens, slot, 0, history);
    }
    stage_.writer().add_prompt(0, 0, 1, false);
    stage_.run_step([] {});
  }

  // Takes a slot there without any of these ops.
  void skip_to(int slot, int length) {
    rig_.device().copy(stage_.slots().lengths + slot, &length, sizeof(length));
    lengths_[slot] = length;
  }
  void add_prompt(int slot, int rows) {
    stage_.writer().add_prompt(slot, lengths_[slot], rows, false, histories_[slot].data());
    entries_.push_back({slot, rows, rows});
  }
  void add_generating(int slot, int rows) {
    stage_.writer().add_generating(slot, rows, true);
    entries_.push_back({slot, rows, rows});
  }
  void add_verifying(int slot, int drafts) {
    stage_.writer().add_verifying(slot, drafts);
    entries_.push_back({slot, 1 + drafts, 1});
  }

  // Generating sequences go on by themselves, so one launch can be repeated.
  void check(const std::string& what, int padding = 0, Launch launch = Launch::kDirect,
             int repeats = 1) {
    const int rows = stage_.writer().shape().rows + padding;
    const auto tables = static_cast<int>(lookup_.tables.size());
    const auto make_out = [&] {
      return DeviceGrid(rig_, DType::kBF16, tables * rows, lookup_.format().width);
    };
    const DeviceGrid out = make_out();
    std::vector<DeviceGrid> copies;
    copies.reserve(repeats);
    for (int i = 0; i < repeats; ++i) copies.push_back(make_out());
    const auto ops = [&] {
      rig_.backend().stage_ngrams({&stage_.batch(), &lookup_});
      for (int table = 0; table < tables; ++table) {
        rig_.backend().take_ngrams({&stage_.batch(), &lookup_, table,
                                    out.tensor().row_range(table * rows, rows), rounds_});
      }
    };
    const auto keep = [&](int i) {
      rig_.device().copy(copies[i].tensor().data, out.tensor().data,
                         sizeof(uint16_t) * tables * rows * out.tensor().stride);
    };
    stage_.run_step(ops, padding, launch, {repeats, keep});

    for (int i = 0; i < repeats; ++i) {
      const Grid want = expected(rows);
      const Grid got = copies[i].read("out");
      if (got == want) continue;
      expect_close(got, want, {}, str("{}, launch {}, against the formula", what, i),
                   [&](int row) { return str("{} of table {}", row % rows, row / rows); });
    }
    entries_.clear();
  }

 private:
  struct Entry {
    int slot;
    int rows;
    int settled;
  };

  // Also moves the sequences on.
  Grid expected(int rows) {
    Grid want(DType::kBF16, static_cast<int>(lookup_.tables.size()) * rows, lookup_.format().width);
    int row = 0;
    for (const Entry& entry : entries_) {
      for (int i = 0; i < entry.rows; ++i)
        fill(want, rows, row++, entry.slot, lengths_[entry.slot] + i);
      lengths_[entry.slot] += entry.settled;
    }
    while (row < rows) fill(want, rows, row++, 0, -1);
    return rounds_ ? rounded(want, Rounding::kF8) : want;
  }

  void fill(Grid& want, int rows, int row, int slot, int position) const {
    const int width = lookup_.width;
    for (const NgramTable& table : lookup_.tables) {
      const auto* codes = reinterpret_cast<const uint8_t*>(table.codes.get());
      const auto* scales = reinterpret_cast<const uint8_t*>(table.scales.get());
      const auto term = [&](int back) {
        const int32_t token =
            back <= position ? histories_[slot][position - back] : lookup_.pad_token;
        return lookup_.token_map[token] * table.multipliers[back];
      };
      uint64_t hash = term(0);
      for (int column = 0; column < lookup_.columns(); ++column) {
        if (column % lookup_.heads == 0) hash ^= term(1 + column / lookup_.heads);
        const uint64_t first = (table.offsets[column] + hash % table.primes[column]) * width;
        for (int i = 0; i < width; ++i) {
          want.set(
              row, column * width + i,
              e4m3_to_float(codes[first + i]) * e8m0_to_float(scales[(first + i) / kMicroGroup]));
        }
      }
      row += rows;
    }
  }

  Rig& rig_;
  const NgramLookup& lookup_;
  bool rounds_;
  Stage stage_;
  std::vector<int> lengths_;
  std::vector<std::vector<int32_t>> histories_;
  std::vector<Entry> entries_;
};

constexpr int kSlots = 70;

void prompts(Steps& steps, const Setup& setup) {
  steps.add_prompt(1, 1);
  steps.check("A prompt of one token");
  steps.add_prompt(2, 64);
  steps.add_prompt(0, 2);
  steps.add_prompt(3, 33);
  steps.check("Three prompts");
  steps.add_prompt(2, setup.long_prompt);
  steps.check("A second chunk");
}

void generating(Steps& steps, const Setup& /*setup*/) {
  for (int slot = 0; slot < 65; ++slot) steps.skip_to(slot, 1 + slot);
  for (const int seqs : {1, 2, 9, 65}) {
    for (int slot = 0; slot < seqs; ++slot) steps.add_generating(slot, 1);
    steps.check(str("{} generating rows", seqs), 0, Launch::kDirect, seqs < 9 ? 3 : 1);
  }
  steps.add_verifying(4, 5);
  steps.add_generating(0, 1);
  steps.add_generating(7, 70);
  steps.add_prompt(66, 17);
  steps.add_prompt(65, 3);
  steps.check("Drafts, a replay and prompts");
}

void from_graphs(Steps& steps, const Setup& /*setup*/) {
  for (int slot = 0; slot < 3; ++slot) steps.skip_to(slot, 1 + 30 * slot);
  steps.add_generating(0, 1);
  steps.check("One row from a graph", 0, Launch::kFromGraph, 6);
  steps.add_generating(2, 1);
  steps.add_verifying(1, 3);
  steps.check("A padded step from a graph", 3, Launch::kFromGraph, 4);
  steps.add_generating(0, 1);
  steps.add_prompt(5, 9);
  steps.check("A step after the graphs");
}

std::vector<Case> all_cases() {
  using Script = void (*)(Steps&, const Setup&);
  const std::pair<const char*, Setup> setups[] = {
      {"tiny", {4, 2, 32, 2}},
      {"order2_rounds", {2, 1, 96, 1, true}},
      {"order8_rounds", {kMostNgramTokens, 1, 32, 3, true}},
      {"large_flash_rounds", {4, 8, 256, 2, true, 200}}};
  const std::pair<const char*, Script> scripts[] = {
      {"prompts", prompts}, {"generating", generating}, {"graphs", from_graphs}};
  std::vector<Case> cases;
  for (const auto& [name, setup] : setups) {
    // A back end outlasts its cases, and may know a lookup by its address.
    const auto lookup = std::make_shared<std::optional<NgramLookup>>();
    for (const auto& [kind, script] : scripts) {
      const auto body = [lookup, setup, script](Rig& rig) {
        if (!*lookup) *lookup = make_lookup(setup);
        Steps steps(rig, **lookup, setup.rounds, kSlots);
        script(steps, setup);
      };
      cases.emplace_back("ngrams", std::string(name) + "_" + kind, body, Case::kKnownAnswer);
    }
  }
  return cases;
}

const std::vector<Case> kCases = all_cases();

}  // namespace
}  // namespace plait::conformance
