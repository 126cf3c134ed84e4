#include "cache/block_pool.h"

#include <gtest/gtest.h>

namespace plait {
namespace {

using Blocks = std::vector<BlockId>;

TEST(BlockPool, ReusesTouchedBlocksBeforeFreshOnes) {
  BlockPool pool(100);
  Blocks first;
  Blocks second;
  pool.take(2, first);
  pool.take(1, second);
  EXPECT_EQ(first, (Blocks{0, 1}));

  pool.give_back(first);
  EXPECT_TRUE(first.empty());
  EXPECT_FALSE(pool.is_held(0));
  pool.take(3, second);
  EXPECT_EQ(second, (Blocks{2, 0, 1, 3}));
  EXPECT_EQ(pool.free_blocks(), 96);
}

TEST(BlockPoolDeathTest, StopsAtADoubleFreeOrAnOverdraft) {
  BlockPool pool(2);
  Blocks owner;
  pool.take(1, owner);
  Blocks copy = owner;
  pool.give_back(owner);
  EXPECT_DEATH(pool.give_back(copy), "freed twice");
  EXPECT_DEATH(pool.take(3, owner), "free_blocks");
}

}  // namespace
}  // namespace plait
