// Which blocks of the state arena (ops/state.h) are free. It deals in ids and touches no memory.
#pragma once

#include <cstdint>
#include <vector>

namespace plait {

using BlockId = int32_t;

// The block given back last is taken first, so a lightly loaded server keeps to a small part of the
// arena. On the CPU, the rest then costs no memory.
class BlockPool {
 public:
  explicit BlockPool(int blocks);

  int total_blocks() const { return static_cast<int>(held_.size()); }
  int free_blocks() const { return static_cast<int>(free_.size()); }
  bool is_held(BlockId block) const { return held_.at(block); }

  // Appends `count` blocks, which must be free, to `owner`.
  void take(int count, std::vector<BlockId>& owner);
  // Leaves `owner` empty.
  void give_back(std::vector<BlockId>& owner);

 private:
  std::vector<BlockId> free_;
  std::vector<bool> held_;
};

}  // namespace plait
