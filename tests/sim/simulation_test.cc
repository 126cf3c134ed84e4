// The real scheduler under random limits, loads, cancels and depths of overlap. A failure prints
// the seed, which replays it.
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <map>

#include "base/hash.h"
#include "scheduler/scheduler.h"
#include "sim/fake_device.h"

namespace plait::sim {
namespace {

constexpr int kSeeds = 200;
constexpr int kBusyTicks = 600;
constexpr int kDrainTicks = 100'000;

// How often the hard cases came up, so that the test cannot pass by missing them.
struct Coverage {
  uint64_t finished = 0;
  uint64_t preemptions = 0;
  uint64_t cancels = 0;
  uint64_t dropped_draws = 0;
  uint64_t replays = 0;
  uint64_t forks = 0;
};

class Simulation {
 public:
  Simulation(uint64_t seed, Coverage& coverage)
      : seed_(seed),
        coverage_(coverage),
        limits_(random_limits()),
        // Small pools make preemption common.
        blocks_(limits_.state_blocks + limits_.pages() + between(0, 3 * limits_.seqs)),
        depth_(between(1, 3)),
        arrival_odds_(between(5, 60)),
        scheduler_(limits_, blocks_),
        device_(limits_, blocks_) {}

  void run() {
    for (int tick = 0; tick < kBusyTicks || !scheduler_.idle(); ++tick) {
      ASSERT_LT(tick, kBusyTicks + kDrainTicks) << "a sequence is starving";
      if (tick < kBusyTicks && one_in(arrival_odds_)) submit();
      if (tick < kBusyTicks && one_in(4 * arrival_odds_)) cancel();
      if (std::ssize(in_flight_) == depth_ || !launch()) {
        ASSERT_EQ(in_flight_.empty(), scheduler_.idle()) << "nothing can run, yet work is left";
        if (!in_flight_.empty()) retire();
      }
      scheduler_.audit();
      if (testing::Test::HasFailure()) return;
    }
    EXPECT_TRUE(clients_.empty());
    EXPECT_EQ(scheduler_.used_blocks(), 0);
    coverage_.preemptions += scheduler_.preemptions();
  }

 private:
  struct Client {
    SequenceSpec spec;
    Answer received;
  };

  struct Step {
    StepPlan plan;
    StepOutcome outcome;
  };

  int between(int least, int most) {
    return least + static_cast<int>(keyed_bits(seed_, draws_++) % (most - least + 1));
  }
  bool one_in(int odds) { return between(1, odds) == 1; }

  StepLimits random_limits() {
    const int seqs = between(1, 8);
    const int rows = between(kPageTokens, 300);
    return {.seqs = seqs,
            .rows = rows,
            .generating_rows = between(seqs, one_in(2) ? rows : seqs + 4),
            .length = between(2, 400),
            .state_blocks = between(0, 2)};
  }

  void submit() {
    const int near_a_boundary = kPageTokens * between(1, 3) + between(-1, 1);
    const int prompt =
        std::min(limits_.length, one_in(3) ? near_a_boundary : between(1, limits_.length / 2));
    SequenceSpec spec{.id = ++last_id_};
    for (int i = 0; i < prompt; ++i) spec.prompt.push_back(between(0, kVocabulary - 1));
    spec.max_length = one_in(8) ? prompt : between(prompt, limits_.length);
    if (one_in(2)) {  // A short prompt with a long answer outgrows what it was admitted with.
      spec.prompt.resize(std::min(prompt, between(1, kPageTokens)));
      spec.max_length = limits_.length;
    } else {
      for (int i = between(0, 2); i > 0; --i) {
        spec.stop_tokens.push_back(between(0, kVocabulary - 1));
      }
    }
    spec.settings = {.key = spec.id, .prompt_logprobs = one_in(2) ? 0 : kNoLogprobs};
    const int twins =
        spec.settings.prompt_logprobs == kNoLogprobs && !one_in(4) ? between(1, 4) : 0;
    spec.family = twins > 0 ? spec.id : 0;
    for (int i = 0; i <= twins; ++i) {
      if (i > 0) spec.settings.key = spec.id = ++last_id_;
      clients_[spec.id] = {.spec = spec};
      scheduler_.add(spec);
    }
  }

  void cancel() {
    if (clients_.empty()) return;
    const auto victim = std::next(clients_.begin(), between(0, std::ssize(clients_) - 1));
    scheduler_.cancel(victim->first);
    clients_.erase(victim);
    ++coverage_.cancels;
  }

  bool launch() {
    Step step;
    if (!scheduler_.plan(step.plan)) return false;
    const StepShape& shape = step.plan.descriptor.shape();
    EXPECT_LE(shape.rows, limits_.rows);
    EXPECT_LE(shape.seqs, limits_.seqs);
    EXPECT_LE(shape.generating_rows, limits_.generating_rows);
    if (shape.generating_rows > shape.generating_seqs) ++coverage_.replays;
    if (!step.plan.copies.empty()) ++coverage_.forks;
    step.outcome = device_.run(step.plan);
    in_flight_.push_back(std::move(step));
    expect_one_user_of_each_block();
    return true;
  }

  void expect_one_user_of_each_block() const {
    std::map<BlockId, SequenceId> users;
    for (const auto& [plan, outcome] : in_flight_) {
      for (size_t i = 0; i < plan.members.size(); ++i) {
        for (const BlockId block : outcome.touched[i]) {
          ASSERT_EQ(users.emplace(block, plan.members[i].id).first->second, plan.members[i].id)
              << "block " << block << " was handed on while a step that touches it is in flight";
        }
      }
    }
  }

  void retire() {
    const auto& [plan, outcome] = in_flight_.front();
    const auto progress = scheduler_.commit(plan, outcome.draws);
    coverage_.dropped_draws += plan.members.size() - progress.size();
    for (const auto& [member, token, end] : progress) {
      Client& client = clients_.at(member.id);
      const auto scores = outcome.scores.begin() + member.scored.first;
      client.received.prompt_scores.insert(client.received.prompt_scores.end(), scores,
                                           scores + member.scored.count);
      if (token) client.received.tokens.push_back(*token);
      if (end == Progress::End::kNone) continue;
      EXPECT_TRUE(client.received == answer_alone(client.spec)) << "request " << member.id;
      clients_.erase(member.id);
      ++coverage_.finished;
    }
    in_flight_.pop_front();
  }

  uint64_t seed_;
  uint64_t draws_ = 0;
  Coverage& coverage_;
  StepLimits limits_;
  int blocks_;
  int depth_;
  int arrival_odds_;
  Scheduler scheduler_;
  FakeDevice device_;
  std::deque<Step> in_flight_;
  std::map<SequenceId, Client> clients_;
  SequenceId last_id_ = 0;
};

TEST(Simulation, EveryRequestGetsWhatItWouldGetAlone) {
  Coverage coverage;
  for (int seed = 0; seed < kSeeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Simulation(seed, coverage).run();
  }
  for (const uint64_t count : {coverage.finished, coverage.preemptions, coverage.cancels,
                               coverage.dropped_draws, coverage.replays, coverage.forks}) {
    EXPECT_GT(count, kSeeds / 2);
  }
}

}  // namespace
}  // namespace plait::sim
