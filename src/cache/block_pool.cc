#include "cache/block_pool.h"

#include <numeric>

#include "base/error.h"

namespace plait {

BlockPool::BlockPool(int blocks) : free_(blocks), held_(blocks) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

void BlockPool::take(int count, std::vector<BlockId>& owner) {
  PLAIT_CHECK(count >= 0 && count <= free_blocks());
  for (int i = 0; i < count; ++i) {
    held_[free_.back()] = true;
    owner.push_back(free_.back());
    free_.pop_back();
  }
}

void BlockPool::give_back(std::vector<BlockId>& owner) {
  for (; !owner.empty(); owner.pop_back()) {
    PLAIT_CHECK(is_held(owner.back()), "a block was freed twice");
    held_[owner.back()] = false;
    free_.push_back(owner.back());
  }
}

}  // namespace plait
