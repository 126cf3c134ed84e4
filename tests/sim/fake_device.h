// A device for the simulation. It reads real descriptors into real slot tables, and its "model" is
// a hash of all that a sequence's blocks hold. So any wrong page, state, token or row kind changes
// what is drawn.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "scheduler/plan.h"
#include "scheduler/sequence.h"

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
  std::vector<uint64_t> scores;            // By row, of the token after it.
  std::vector<std::set<BlockId>> touched;  // By member.
};

class FakeDevice {
 public:
  FakeDevice(const StepLimits& limits, int blocks);

  StepOutcome run(const StepPlan& plan);

 private:
  uint64_t run_row(const RowInfo& row, bool in_prompt, std::set<BlockId>& touched);

  StepLimits limits_;
  std::vector<uint64_t> arena_;  // A block is kPageTokens words.
  std::vector<int32_t> lengths_, tokens_, pages_, blocks_;
  std::vector<SamplerSettings> settings_;
  SlotTables slots_;
};

}  // namespace plait::sim
