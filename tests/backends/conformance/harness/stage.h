// The slot tables, arena and batch arrays that steps run on.
#pragma once

#include "backends/conformance/harness/rig.h"

namespace plait::conformance {

struct StageSize {
  int slots = 0;
  int max_tokens = 0;
  int blocks = 0;
};

// The arena starts as poison, and its blocks are handed out in random order. Table entries that
// were never set name a block that stays poison.
class Stage {
 public:
  Stage(Rig& rig, const StageSize& size, const std::vector<StateDecl>& decls = {});

  const StateLayout& layout() const { return layout_; }
  const SlotTables& slots() const { return batch_.slots; }
  const Batch& batch() const { return batch_; }

  bool has_state_blocks(int slot) const { return !state_blocks_[slot].empty(); }

  // Describes the next step.
  StepWriter& writer() { return writer_; }
  // These add to the next step's patches.
  void give_state_blocks(int slot);
  void give_pages(int slot, int tokens);
  // As a hit in the prefix cache does. `to_slot` has no pages yet.
  void share_pages(int from_slot, int to_slot, int tokens);
  // Gives `slot` state blocks, for the state after this row of the next step.
  void add_snapshot(int row, int slot);

  // Copies one slot's state blocks to another's.
  void copy_state(int from_slot, int to_slot);

  // Runs begin_step with this many padding sequences, then `ops`. Clears the writer.
  void run_step(const std::function<void()>& ops, int padding = 0, Launch launch = Launch::kDirect,
                const Repeats& repeats = {});

  // Fails the test if the arena has changed outside these declarations' share of the given blocks.
  void expect_only_written(std::span<const StateId> ids);

 private:
  int32_t take_block();

  Rig& rig_;
  StageSize size_;
  std::vector<StateDecl> decls_;
  StateLayout layout_;
  Batch batch_;
  StepWriter writer_;
  std::vector<int32_t> free_blocks_;
  std::vector<std::vector<int32_t>> pages_;         // By slot.
  std::vector<std::vector<int32_t>> state_blocks_;  // By slot.
};

}  // namespace plait::conformance
