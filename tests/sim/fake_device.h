// A device for the simulation. It reads real descriptors into real slot tables, and its "model" is
// a hash of all that a sequence's blocks hold. So any wrong page, state, token or row kind changes
// what is drawn. With StepLimits::reach it has upper layers too, which run only the reached rows.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "cache/block_store.h"
#include "ops/drafts.h"
#include "scheduler/plan.h"

namespace plait::sim {

inline constexpr int kVocabulary = 200;

struct Answer {
  std::vector<int32_t> tokens;
  std::vector<uint64_t> prompt_scores;

  bool operator==(const Answer&) const = default;
};

// What a request must give, worked out without slots, blocks or steps.
Answer answer_alone(const SequenceSpec& spec);

struct StepOutcome {
  std::vector<int32_t> draws;
  std::vector<DraftOutcome> drafts;
  std::vector<uint64_t> scores;  // By row, of the token after it.
};

// A drafter: the token for a position of the sequence with this key, or kNoDraft.
using Guess = std::function<int32_t(uint64_t key, int position)>;

class FakeDevice {
 public:
  FakeDevice(const StepLimits& limits, int blocks, int host_blocks);

  // `snapshots` stands in for the descriptor's.
  StepOutcome run(const StepPlan& plan, std::span<const Snapshot> snapshots, const Guess& guess);
  void copy(Tier from, Tier to, std::span<const BlockCopy> copies);

 private:
  uint64_t* block(SlotTable table, int slot, int index);
  void run_sequence(const Batch& batch, int index, std::span<uint64_t> hidden);
  void run_upper_layers(const Batch& batch, int index, std::span<uint64_t> hidden);

  StepLimits limits_;
  ByTier<std::vector<uint64_t>> memory_;  // A block is kPageTokens words.
  std::vector<int32_t> lengths_, accepted_, tokens_, pages_, blocks_;
  std::vector<SamplerSettings> settings_;
  SlotTables slots_;
  std::vector<std::byte> descriptor_;
};

}  // namespace plait::sim
