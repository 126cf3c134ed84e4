// The policy, case by case. tests/sim checks that any mix of cases gives the right tokens.
#include "scheduler/fixture.h"

namespace plait {
namespace {

TEST_F(SchedulerTest, PromptsSplitOnPagesAndShareStepsWithDecoding) {
  start(100);
  add(1, 10, 5);
  add(2, 300, 5);
  add(3, 30, 5);
  EXPECT_EQ(step(), "1p10* 2p128");
  EXPECT_EQ(step(), "1g1* 2p172*");
  EXPECT_EQ(step(), "1g1* 2g1* 3p30*");
}

TEST_F(SchedulerTest, AShortPromptGoesBesideALongOneAndPastAnother) {
  start(100);
  add(1, 500, 5);
  add(2, 500, 5);
  EXPECT_EQ(step(), "1p192");
  add(3, 30, 5);
  EXPECT_EQ(step(), "3p30* 1p128");
}

TEST_F(SchedulerTest, ChunksShrinkWithDepthOnlyWhileStreamsWait) {
  limits_.attention_parity = 200;
  start(100);
  add(1, 500, 1);
  EXPECT_EQ(step(), "1p192");
  EXPECT_EQ(step(), "1p192");
  EXPECT_EQ(step(), "1p116*");
  add(2, 1, 50);
  add(3, 500, 1);
  EXPECT_EQ(step(), "2p1* 3p128");
  for (int chunk = 0; chunk < 5; ++chunk) EXPECT_EQ(step(), "2g1* 3p64");
}

TEST_F(SchedulerTest, AnUrgentRequestTakesTheSlotOfTheLeastUrgent) {
  start(100, 2);
  add(1, 10, 50, 5);
  add(2, 10, 50, 7);
  add(3, 10, 50, 7);
  EXPECT_EQ(step(), "1p10* 2p10*");
  add(4, 20, 2, 6);
  EXPECT_EQ(step(), "1g1* 2g1*");
  EXPECT_EQ(step(), "1g1* 4p20*");
  EXPECT_EQ(step(), "1g1* 4g1*");
  EXPECT_EQ(step(), "1g1* 2p10");
  EXPECT_EQ(scheduler_->preemptions(), 1);
}

TEST_F(SchedulerTest, AFloodOfUrgentRequestsStarvesNobody) {
  start(100, 1);
  add(1, 300, 20, 1);
  int steps = 0;
  for (SequenceId id = 2; !finished_.contains(1); ++id, ++steps) {
    ASSERT_LT(steps, 200);
    add(id, 10, 1);
    step();
  }
  EXPECT_EQ(std::ssize(finished_), kMostOvertakes + 1);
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
  EXPECT_EQ(scheduler_->cache().used_blocks(), 2);
  EXPECT_TRUE(commit().empty());
  EXPECT_EQ(scheduler_->cache().used_blocks(), 0);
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

TEST_F(SchedulerTest, APipelineHoldsAShareOfTheStreamsInEachStage) {
  limits_.stages = 2;
  start(40);
  for (const SequenceId id : {1, 2, 3}) add(id, 10, 9);
  EXPECT_EQ(plan(), "1p10* 2p10* 3p10*");
  EXPECT_EQ(plan(1), "");
  EXPECT_EQ(plan(0), "1g1* 2g1*");
  commit();
  EXPECT_EQ(plan(1), "3g1*");
  commit();
  add(4, 400, 9);
  EXPECT_EQ(plan(1), "1g1* 2g1* 4p128");
  commit();
  EXPECT_EQ(plan(1), "3g1* 4p128");
}

}  // namespace
}  // namespace plait
