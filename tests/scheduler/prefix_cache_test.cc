// What the prefix cache hits, keeps and gives up. tests/sim checks that no hit changes an answer.
#include <numeric>

#include "scheduler/fixture.h"

namespace plait {
namespace {

using Tokens = std::vector<int32_t>;

// Texts with different keys have no token in common.
Tokens text(int key, int length) {
  Tokens tokens(length);
  std::iota(tokens.begin(), tokens.end(), 100'000 * key + 100);
  return tokens;
}

Tokens operator+(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

class PrefixCacheTest : public SchedulerTest {
 protected:
  // The state is as large beside a page as Qwen3.6-35B's.
  PrefixCacheTest() {
    limits_ = {.rows = 8192, .generating_rows = 64, .length = 32768, .state_blocks = 57};
  }

  SequenceId submit(const Tokens& prompt, std::vector<int> boundaries = {}) {
    scheduler_->add({.id = ++last_id_,
                     .prompt = prompt,
                     .max_length = static_cast<int>(prompt.size()) + 1,
                     .cache_scope = "",
                     .boundaries = std::move(boundaries)});
    return last_id_;
  }

  void transfer() {
    for (const Tier to : kTiers) {
      if (!scheduler_->cache().start_transfer(to).empty()) scheduler_->cache().finish_transfer(to);
    }
  }

  void finish() {
    while (!scheduler_->idle()) {
      if (!plan().empty()) commit();
      transfer();
    }
  }

  int cached(const Tokens& prompt, std::vector<int> boundaries = {}) {
    const SequenceId id = submit(prompt, std::move(boundaries));
    finish();
    return finished_.at(id);
  }

  SequenceId last_id_ = 1000;
};

TEST_F(PrefixCacheTest, AForkIsLearnedFromTheSecondPromptAtEverySplit) {
  for (int shared = 1000; shared <= 1800; shared += 50) {
    start(3000);
    for (int i = 1; i <= 10; ++i) {
      EXPECT_EQ(cached(text(0, shared) + text(i, 2300 - shared)), i < 3 ? 0 : shared / 64 * 64);
    }
  }
}

TEST_F(PrefixCacheTest, ANamedBoundaryServesTheSecondPrompt) {
  start(3000);
  cached(text(0, 1400) + text(1, 900), {1400});
  EXPECT_EQ(cached(text(0, 1400) + text(2, 900)), 1344);
}

TEST_F(PrefixCacheTest, TheLastRowAlwaysRuns) {
  start(3000);
  for (const int length : {64, 65, 128, 400}) {
    EXPECT_EQ(cached(text(length, length)), 0);
    EXPECT_EQ(cached(text(length, length)), (length - 1) / 64 * 64);
  }
}

TEST_F(PrefixCacheTest, ALongPromptLeavesSnapshotsAlongItsWay) {
  start(3000);
  cached(text(0, 30'000));
  EXPECT_EQ(cached(text(0, 20'000) + text(1, 100)), 16'384);
}

TEST_F(PrefixCacheTest, PromptsThatArriveTogetherComputeTheirPrefixOnce) {
  for (const int state_blocks : {0, 57}) {
    limits_.state_blocks = state_blocks;
    start(3000);
    last_id_ = 0;
    for (int i = 1; i <= 3; ++i) submit(text(0, 10'000) + text(i, 100));
    submit(text(4, 50));
    EXPECT_EQ(step(), "1p8192");
    EXPECT_EQ(step(), "1p1908* 4p50*");
    EXPECT_EQ(step(), "2p116* 3p116*");
  }
}

TEST_F(PrefixCacheTest, SnapshotsThatAConversationHasPassedGoBeforeAnotherConversation) {
  start(900);
  cached(text(0, 8000));
  for (int turn = 1; turn <= 14; ++turn) cached(text(1, 1000 * turn));
  EXPECT_EQ(cached(text(1, 15'000)), 13'952);
  EXPECT_EQ(cached(text(0, 8100)), 7936);
}

TEST_F(PrefixCacheTest, WhatSavesLittleGoesFirstButAllGoesInTheEnd) {
  start(1000);
  cached(text(0, 8000));
  for (int i = 1; i <= 17; ++i) cached(text(i, 70));
  EXPECT_EQ(cached(text(0, 8000)), 7936);
  EXPECT_EQ(cached(text(1, 70)), 0);
  for (int i = 20; i < 80; ++i) cached(text(i, 70));
  EXPECT_EQ(cached(text(0, 8000)), 0);
}

TEST_F(PrefixCacheTest, WithoutSnapshotsPagesGoOneByOneFromTheOldestEnd) {
  limits_.state_blocks = 0;
  limits_.length = 6400;
  start(100);
  cached(text(0, 64 * 90));
  cached(text(1, 64 * 15 - 1));
  EXPECT_EQ(cached(text(0, 64 * 90)), 64 * 85);
}

TEST_F(PrefixCacheTest, APrefixComesBackFromTheHostWhileOthersRun) {
  cache_.host_blocks = 3000;
  start(800);
  cached(text(0, 30'000));
  cached(text(1, 30'000));
  EXPECT_GT(scheduler_->cache().kept_blocks(Tier::kHost), 400);

  const SequenceId returning = submit(text(0, 30'100));
  while (scheduler_->running() == 0) {
    transfer();
    ASSERT_EQ(plan(), "");
  }
  add(1, 10, 100);
  while (scheduler_->running() == 1 && plan().empty()) {
    ASSERT_FALSE(scheduler_->cache().start_transfer(Tier::kHost).empty());
    scheduler_->cache().finish_transfer(Tier::kHost);
  }
  commit();
  EXPECT_EQ(step(), "1g1*");
  finish();
  EXPECT_EQ(finished_.at(returning), 29'952);
}

}  // namespace
}  // namespace plait
