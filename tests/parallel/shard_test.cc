#include "parallel/shard.h"

#include <gtest/gtest.h>

#include <set>

#include "ops/records.h"

namespace plait {
namespace {

// The slot formulas of vLLM's decode context parallelism, written out with divisions.
void check_deal(int ratio, int ranks, int interleave) {
  const int per_block = kPageTokens / ratio / ranks;
  constexpr int kPages = 5;
  std::vector<int32_t> pages{3, 0, 4, 1, 2};
  std::vector<std::byte> arena(size_t{kPages} * per_block * 2);
  const SlotTables slots{.pages = pages.data(),
                         .arena = arena.data(),
                         .block_bytes = int64_t{per_block} * 2,
                         .max_pages = kPages};
  for (int rank = 0; rank < ranks; ++rank) {
    const Deal deal =
        Shard::of({.tensor = ranks, .context = ranks, .interleave = interleave}, rank).deal();
    const PagedEntries entries{.format = {.width = 1}, .ratio = ratio, .deal = deal};
    ASSERT_EQ(kPageTokens / entries.state().ratio, per_block);
    std::set<std::byte*> taken;
    for (int j = 0; j < kPages * per_block * ranks; ++j) {
      ASSERT_EQ(deal.count(j), std::ssize(taken));
      const int i = j % (per_block * ranks);
      ASSERT_EQ(deal.owns(j), i / interleave % ranks == rank);
      if (!deal.owns(j)) continue;
      const int local = j / (per_block * ranks) * per_block +
                        i / (interleave * ranks) * interleave + i % interleave;
      const int slot = pages[local / per_block] * per_block + local % per_block;
      ASSERT_EQ(deal.local(j), local);
      ASSERT_EQ(deal.global(local), j);
      ASSERT_EQ(entries.entry(slots, 0, local), &arena[size_t{2} * slot]);
      ASSERT_TRUE(taken.insert(entries.entry(slots, 0, local)).second);
    }
    ASSERT_EQ(std::ssize(taken), kPages * per_block);
  }
}

TEST(Deal, EveryEntryHasOneOwnerAndASlotOfItsOwn) {
  for (const int ratio : {1, 2}) {
    for (int ranks = 1; ranks * ratio <= kPageTokens; ranks *= 2) {
      for (int interleave = 1; interleave * ranks * ratio <= kPageTokens; interleave *= 2) {
        SCOPED_TRACE(testing::PrintToString(std::tuple(ratio, ranks, interleave)));
        check_deal(ratio, ranks, interleave);
      }
    }
  }
}

TEST(Shard, CutsCoverAWidthOnWholeBlocks) {
  for (int ranks = 1; ranks <= 8; ++ranks) {
    for (const int width : {96, 320, 1024, 1160}) {
      int end = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        const Range own = Shard::of({.tensor = ranks}, rank).cut(width, 128).value_or(Range());
        ASSERT_EQ(own.count > 0, width > 128 * (ranks - 1));
        EXPECT_TRUE(own.first == end && own.first % 128 == 0);
        end = own.end();
      }
      EXPECT_TRUE(end == width || end == 0);
    }
  }
}

TEST(Shard, ExpertsAreWholeWhereTheirWidthDoesNotSplit) {
  const Shard last = Shard::of({.tensor = 8}, 7);
  EXPECT_EQ(last.experts(256, 1024, 128).width, (Range{896, 128}));
  EXPECT_EQ(last.experts(256, 512, 128).experts, (Range{224, 32}));
  EXPECT_THROW(last.experts(7, 512, 128), ConfigError);
}

TEST(Shard, StagesBeginOnlyWhereTheyMay) {
  const std::vector starts{1, 2, 8, 14, 20};
  const auto counts = [&](int stages) {
    std::vector<int> all(stages);
    for (int i = 0; i < stages; ++i)
      all[i] = Shard::of({.pipeline = stages}, i).layers(40, starts).count;
    return all;
  };
  EXPECT_EQ(counts(2), (std::vector{20, 20}));
  EXPECT_EQ(counts(4), (std::vector{8, 6, 6, 20}));
  EXPECT_EQ(counts(6), (std::vector{1, 1, 6, 6, 6, 20}));
  EXPECT_THROW(counts(7), ConfigError);
}

}  // namespace
}  // namespace plait
