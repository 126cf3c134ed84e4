// The policy, case by case. tests/sim checks that any mix of cases gives the right tokens.
#include "scheduler/scheduler.h"

#include <gtest/gtest.h>

#include <string>

namespace plait {
namespace {

constexpr int32_t kStopToken = 9;

class SchedulerTest : public testing::Test {
 protected:
  void start(int blocks, int seqs = 4) {
    limits_ = {.seqs = seqs, .rows = 192, .generating_rows = 8, .length = 512, .state_blocks = 1};
    scheduler_.emplace(limits_, blocks);
  }

  void add(SequenceId id, int prompt, int max_tokens) {
    scheduler_->add({.id = id,
                     .prompt = std::vector<int32_t>(prompt),
                     .max_length = prompt + max_tokens,
                     .stop_tokens = {kStopToken}});
  }

  // Plans a step, and spells it: "1g1* 2p64" is one generating row of sequence 1, which draws, and
  // 64 prompt rows of sequence 2.
  std::string plan() {
    StepPlan step;
    if (!scheduler_->plan(step)) return "";
    std::vector<std::byte> bytes(limits_.descriptor_bytes());
    step.descriptor.write(bytes);
    const StepEntry* entry = reinterpret_cast<const StepHeader*>(bytes.data())->entries();
    std::string text;
    for (const StepMember& member : step.members) {
      text += (text.empty() ? "" : " ") + std::to_string(member.id) +
              (entry->start == kAfterLastStep ? "g" : "p") + std::to_string(entry->rows) +
              (entry->sampled != 0 ? "*" : "");
      ++entry;
    }
    in_flight_.push_back(step);
    return text;
  }

  std::span<const Progress> commit(int32_t token = 1) {
    const std::vector<int32_t> draws(in_flight_.front().descriptor.shape().samples, token);
    const auto progress = scheduler_->commit(in_flight_.front(), draws);
    in_flight_.pop_front();
    scheduler_->audit();
    return progress;
  }

  std::string step() {
    std::string text = plan();
    commit();
    return text;
  }

  StepLimits limits_;
  std::optional<Scheduler> scheduler_;
  std::deque<StepPlan> in_flight_;
};

TEST_F(SchedulerTest, PromptsSplitOnPagesAndShareStepsWithDecoding) {
  start(100);
  add(1, 10, 5);
  add(2, 300, 5);
  add(3, 30, 5);
  EXPECT_EQ(step(), "1p10* 2p128");
  EXPECT_EQ(step(), "1g1* 2p172*");
  EXPECT_EQ(step(), "1g1* 2g1* 3p30*");
}

TEST_F(SchedulerTest, PlansAheadButNotPastTheLength) {
  start(100);
  add(1, 10, 2);
  EXPECT_EQ(plan(), "1p10*");
  EXPECT_EQ(plan(), "1g1*");
  EXPECT_EQ(commit()[0].end, Progress::End::kNone);
  EXPECT_EQ(plan(), "");
  EXPECT_EQ(commit()[0].end, Progress::End::kLength);
  EXPECT_TRUE(scheduler_->idle());
}

TEST_F(SchedulerTest, DropsTheDrawAfterAStopAndOnlyThenFrees) {
  start(100);
  add(1, 10, 50);
  plan();
  plan();
  EXPECT_EQ(commit(kStopToken)[0].end, Progress::End::kStop);
  EXPECT_EQ(scheduler_->used_blocks(), 2);
  EXPECT_TRUE(commit().empty());
  EXPECT_EQ(scheduler_->used_blocks(), 0);
}

TEST_F(SchedulerTest, CancellingHandsTheSlotOnOnceItsStepRetires) {
  start(100, 1);
  add(1, 10, 50);
  add(2, 20, 50);
  add(3, 30, 50);
  EXPECT_EQ(plan(), "1p10*");
  scheduler_->cancel(1);
  scheduler_->cancel(2);
  EXPECT_EQ(plan(), "");
  EXPECT_TRUE(commit().empty());
  EXPECT_EQ(plan(), "3p30*");
}

TEST_F(SchedulerTest, TheYoungestIsPreemptedAndReplaysAsGeneratedRows) {
  start(9);
  add(1, 180, 80);
  EXPECT_EQ(step(), "1p180*");
  add(2, 100, 200);
  EXPECT_EQ(step(), "1g1* 2p100*");
  // Each takes one more page. Then the first needs its fifth, for position 256.
  for (int position = 181; position < 256; ++position) ASSERT_EQ(step(), "1g1* 2g1*");
  for (int position = 256; position < 259; ++position) ASSERT_EQ(step(), "1g1*");
  EXPECT_EQ(scheduler_->preemptions(), 1);
  EXPECT_EQ(step(), "2p100");
  for (int replayed = 0; replayed < 72; replayed += 8) ASSERT_EQ(step(), "2g8");
  EXPECT_EQ(step(), "2g4*");
  EXPECT_EQ(step(), "2g1*");
}

// The runner skips the copy of a descriptor that has not changed.
TEST_F(SchedulerTest, SteadyDecodingPatchesNothingWithinAPage) {
  start(100);
  add(1, 60, 50);
  step();
  for (int position = 60; position < 70; ++position) {
    plan();
    std::vector<std::byte> bytes(limits_.descriptor_bytes());
    const size_t patches = position == kPageTokens ? 1 : 0;
    EXPECT_EQ(in_flight_.back().descriptor.write(bytes),
              StepWriter::bytes_for(1, patches, patches));
    commit();
  }
}

}  // namespace
}  // namespace plait
