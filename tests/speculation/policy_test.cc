// The policy against made-up machines, with their own clocks and acceptance.
#include "speculation/policy.h"

#include <gtest/gtest.h>

#include <deque>

#include "base/hash.h"

namespace plait {
namespace {

constexpr StepLimits kLimits{.seqs = 256, .rows = 8192, .generating_rows = 512, .drafts = 7};

struct Load {
  int seqs = 1;
  double chance = 0;      // Of each draft.
  double draft_cost = 0;  // In plain steps.

  double rate(int depth) const {
    double tokens = 1;
    for (int i = 0; i < depth; ++i) tokens = 1 + chance * tokens;
    return tokens / (1 + draft_cost * depth);
  }

  double best_rate() const {
    double best = 0;
    for (const int depth : {0, 1, 2, 3, 5, 7}) {
      if (kLimits.allows(seqs, depth)) best = std::max(best, rate(depth));
    }
    return best;
  }
};

// Two steps are in flight, and times vary by 5%.
class Machine {
 public:
  // Returns the share of the best fixed count's rate.
  double run(const Load& load, int steps) {
    double tokens = 0;
    double time = 0;
    for (std::deque in_flight{policy_.choose(load.seqs)}; steps > 0;
         --steps, in_flight.pop_front()) {
      in_flight.push_back(policy_.choose(load.seqs));
      const int depth = in_flight.front();
      EXPECT_TRUE(kLimits.allows(load.seqs, depth));
      const double cost = 1 + load.draft_cost * depth;
      policy_.note_step(load.seqs, depth, cost * (0.95 + 0.1 * random()) / 500);
      for (int seq = 0; seq < load.seqs; ++seq) {
        int accepted = 0;
        while (accepted < depth && random() < load.chance) ++accepted;
        policy_.note_outcome(depth, accepted);
      }
      tokens += load.rate(depth) * cost;
      time += cost;
    }
    return tokens / time / load.best_rate();
  }

 private:
  double random() { return unit_interval(keyed_bits(1, draws_++)); }

  DraftPolicy policy_{kLimits, true};
  uint64_t draws_ = 0;
};

TEST(DraftPolicy, DraftsThatNeverMatchCostUnderOnePercent) {
  for (const int seqs : {1, 32, 256}) {
    EXPECT_GT(Machine().run({seqs, 0, 0.4}, 3000), 0.99) << seqs;
  }
}

TEST(DraftPolicy, GoodDraftsThatCostTooMuchAreGivenUp) {
  EXPECT_GT(Machine().run({256, 0.8, 1.0}, 1000), 0.99);
}

TEST(DraftPolicy, ComesNearTheBestCount) {
  for (const Load& load :
       {Load{1, 0.8, 0.35}, {1, 0.9, 0.05}, {1, 0.6, 0.2}, {16, 0.75, 0.3}, {256, 0.8, 0.3}}) {
    EXPECT_GT(Machine().run(load, 3000), 0.97) << load.seqs << " at " << load.chance;
  }
}

TEST(DraftPolicy, FollowsTheTextBothWays) {
  Machine machine;
  machine.run({1, 0.85, 0.3}, 1000);
  EXPECT_GT(machine.run({1, 0, 0.3}, 2000), 0.97);
  machine.run({1, 0.85, 0.3}, 400);
  EXPECT_GT(machine.run({1, 0.85, 0.3}, 1000), 0.97);
}

TEST(DraftPolicy, AFixedCountIsTheMostThatFits) {
  const DraftPolicy policy(kLimits, false);
  EXPECT_EQ(policy.choose(1), 7);
  EXPECT_EQ(policy.choose(60), 3);
  EXPECT_EQ(policy.choose(256), 1);
}

}  // namespace
}  // namespace plait
