#include "backends/conformance/harness/stage.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <numeric>

namespace plait::conformance {
namespace {

constexpr int kMaxRows = 65536;

template <typename T>
T* zeros(Rig& rig, size_t count) {
  T* table = rig.array<T>(count + 1);
  rig.device().fill(table, 0, (count + 1) * sizeof(T));
  return table;
}

}  // namespace

Stage::Stage(Rig& rig, const StageSize& size, const std::vector<StateDecl>& decls)
    : rig_(rig),
      size_(size),
      decls_(decls),
      layout_(decls),
      free_blocks_(size.blocks),
      pages_(size.slots),
      state_blocks_(size.slots) {
  const size_t slots = size.slots;
  const int max_pages = ceil_div(size.max_tokens, kPageTokens);
  batch_.slots = {.lengths = zeros<int32_t>(rig, slots),
                  .accepted = zeros<int32_t>(rig, slots),
                  .tokens = zeros<int32_t>(rig, slots * size.max_tokens),
                  .pages = zeros<int32_t>(rig, slots * max_pages),
                  .blocks = zeros<int32_t>(rig, slots * layout_.state_blocks()),
                  .settings = zeros<SamplerSettings>(rig, slots),
                  .arena = rig.array<std::byte>((size.blocks + 1) * layout_.block_bytes()),
                  .block_bytes = static_cast<int64_t>(layout_.block_bytes()),
                  .max_tokens = size.max_tokens,
                  .max_pages = max_pages,
                  .state_blocks = layout_.state_blocks()};
  batch_.rows = rig.array<RowInfo>(kMaxRows);
  batch_.seqs = rig.array<SeqInfo>(kMaxRows);
  batch_.sample_rows = rig.array<int32_t>(kMaxRows);
  std::iota(free_blocks_.begin(), free_blocks_.end(), 1);
}

int32_t Stage::take_block() {
  PLAIT_CHECK(!free_blocks_.empty());
  const auto left = static_cast<int>(free_blocks_.size());
  std::swap(free_blocks_[random_below(1, left, left)], free_blocks_.back());
  const int32_t block = free_blocks_.back();
  free_blocks_.pop_back();
  return block;
}

void Stage::give_state_blocks(int slot) {
  for (int i = 0; i < layout_.state_blocks(); ++i) state_blocks_[slot].push_back(take_block());
  writer_.patch(SlotTable::kStateBlocks, slot, 0, state_blocks_[slot]);
}

void Stage::give_pages(int slot, int tokens) {
  std::vector<int32_t>& pages = pages_[slot];
  const auto first = static_cast<int>(pages.size());
  while (std::ssize(pages) * kPageTokens < tokens) pages.push_back(take_block());
  writer_.patch(SlotTable::kPages, slot, first, std::span(pages).subspan(first));
}

void Stage::share_pages(int from_slot, int to_slot, int tokens) {
  pages_[to_slot].assign(pages_[from_slot].begin(),
                         pages_[from_slot].begin() + tokens / kPageTokens);
  writer_.patch(SlotTable::kPages, to_slot, 0, pages_[to_slot]);
}

void Stage::add_snapshot(int row, int slot) {
  for (int i = 0; i < layout_.state_blocks(); ++i) state_blocks_[slot].push_back(take_block());
  writer_.add_snapshot(row, slot, state_blocks_[slot]);
}

void Stage::copy_state(int from_slot, int to_slot) {
  std::vector<BlockCopy> copies(layout_.state_blocks());
  for (size_t i = 0; i < copies.size(); ++i) {
    copies[i] = {state_blocks_[from_slot].at(i), state_blocks_[to_slot].at(i)};
  }
  rig_.device().copy_blocks({slots().arena, slots().arena, layout_.block_bytes(), copies});
}

void Stage::run_step(const std::function<void()>& ops, int padding, Launch launch,
                     const Repeats& repeats) {
  StepShape& shape = batch_.shape = writer_.shape();
  for (int* count :
       {&shape.rows, &shape.seqs, &shape.generating_rows, &shape.generating_seqs, &shape.samples}) {
    *count += padding;
  }
  PLAIT_CHECK(shape.rows <= kMaxRows);
  batch_.prompts = writer_.prompts();
  batch_.snapshots = writer_.snapshots();
  batch_.histories = writer_.histories();

  static std::vector<std::byte> descriptor(size_t{1} << 20);
  const size_t bytes = writer_.write(descriptor);
  const Buffer on_device = rig_.allocate(bytes);
  rig_.device().copy(on_device.get(), descriptor.data(), bytes);
  rig_.run(
      [&] {
        rig_.backend().begin_step({static_cast<const StepHeader*>(on_device.get()), &batch_});
        ops();
      },
      launch, repeats);
  batch_.prompts = {};
  batch_.snapshots = {};
  batch_.histories = {};
  writer_.clear();
}

void Stage::expect_only_written(std::span<const StateId> ids) {
  const size_t block_bytes = layout_.block_bytes();
  std::vector<uint8_t> arena((size_.blocks + 1) * block_bytes);
  rig_.download(arena.data(), slots().arena, arena.size());

  SlotTables one_slot = slots();
  one_slot.arena = reinterpret_cast<std::byte*>(arena.data());
  for (int slot = 0; slot < size_.slots; ++slot) {
    one_slot.pages = pages_[slot].data();
    one_slot.blocks = state_blocks_[slot].data();
    for (const StateId id : ids) {
      const StateDecl& decl = decls_[id];
      if (decl.kind == StateKind::kPaged) {
        for (int page = 0; page < std::ssize(pages_[slot]); ++page) {
          std::memset(one_slot.page(layout_.paged(id), 0, page), kPoison,
                      decl.unit_bytes * kPageTokens / decl.ratio);
        }
      } else if (!state_blocks_[slot].empty()) {
        for (int unit = 0; unit < decl.units; ++unit) {
          std::memset(one_slot.unit(layout_.fixed(id), 0, unit), kPoison, decl.unit_bytes);
        }
      }
    }
  }
  if (is_poison(arena)) return;
  const auto written = [](uint8_t byte) { return byte != kPoison; };
  const size_t first = std::ranges::find_if(arena, written) - arena.begin();
  ADD_FAILURE() << std::ranges::count_if(arena, written)
                << " bytes outside the op's own state were written, from byte "
                << first % block_bytes << " of block " << first / block_bytes << ". Blocks have "
                << block_bytes << " bytes, and nobody owns block 0.";
}

}  // namespace plait::conformance
