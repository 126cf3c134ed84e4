// Which rows of a prompt the upper layers run. tests/sim checks that they are always enough.
#include <numeric>

#include "base/format.h"
#include "scheduler/fixture.h"

namespace plait {
namespace {

using Steps = std::vector<std::string>;

class ReachTest : public SchedulerTest {
 protected:
  ReachTest() {
    limits_ = {
        .rows = 1024, .generating_rows = 8, .length = 8192, .state_blocks = 57, .reach = 300};
    start(3000);
  }

  // Spells each step's runs: "1024..1100/900" goes on with one that began at 900.
  Steps runs_of(int prompt_tokens, SequenceSpec spec = {}) {
    spec.id = ++last_id_;
    spec.prompt.resize(prompt_tokens);
    std::iota(spec.prompt.begin(), spec.prompt.end(), 100);
    spec.max_length = prompt_tokens + 1;
    scheduler_->add(spec);
    Steps steps;
    while (!plan().empty()) {
      std::string& text = steps.emplace_back();
      for (const SeqInfo& run : in_flight_.back().descriptor.reached()) {
        text += str("{}{}..{}", text.empty() ? "" : " ", run.start, run.start + run.rows);
        if (run.since != run.start) text += str("/{}", run.since);
      }
      commit();
    }
    return steps;
  }

  SequenceId last_id_ = 0;
};

TEST_F(ReachTest, ALongPromptRunsOnlyItsEnd) {
  EXPECT_EQ(runs_of(4000), (Steps{"", "", "", "3700..4000"}));
  EXPECT_EQ(runs_of(2100), (Steps{"", "1800..2048", "2048..2100/1800"}));
  EXPECT_EQ(runs_of(299), (Steps{"0..299"}));
}

TEST_F(ReachTest, AScoredPromptRunsWhole) {
  EXPECT_EQ(runs_of(2000, {.settings = {.prompt_logprobs = 0}}),
            (Steps{"0..1024", "1024..2000/0"}));
}

TEST_F(ReachTest, EachSnapshotHasTheRowsBeforeItAndAHitGoesOnFromThere) {
  EXPECT_EQ(runs_of(2000, {.cache_scope = "", .boundaries = {1100}}),
            (Steps{"788..1024", "1024..1088/788 1684..2000"}));
  EXPECT_EQ(runs_of(2010, {.cache_scope = ""}), (Steps{"1984..2010/0"}));
  EXPECT_EQ(runs_of(1900, {.cache_scope = ""}), (Steps{"1556..1900"}));
}

}  // namespace
}  // namespace plait
