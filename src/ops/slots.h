// What the device knows about each running sequence. A sequence's slot is its row in these tables.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/portable.h"
#include "ops/state.h"

namespace plait {

inline constexpr int kMaxTopLogprobs = 20;
inline constexpr int32_t kNoLogprobs = -1;

// See ops/sample.h.
struct SamplerSettings {
  uint64_t key = 0;       // Names the sequence's random stream: keyed_bits(seed, choice).
  float temperature = 0;  // 0 is greedy.
  int32_t top_k = 0;      // 0 is off.
  float top_p = 1;
  float min_p = 0;
  int32_t logprobs = kNoLogprobs;  // How many of the best tokens to report, up to kMaxTopLogprobs.
  int32_t prompt_logprobs = kNoLogprobs;
  int32_t lists = 0;  // 1: `logprobs` counts tokens of `listed`, to report in place of the best.
  int32_t listed[kMaxTopLogprobs] = {};  // NOLINT(modernize-avoid-c-arrays): kernels read it.
  int32_t unused = 0;                    // Descriptors are compared, so there must be no padding.
};

enum class SlotTable : uint8_t { kTokens, kPages, kStateBlocks, kSettings };

// Device addresses. Only the step descriptor, the sampler and ops/drafts.h write these tables.
struct SlotTables {
  int32_t* lengths = nullptr;           // [slots] The positions computed, without any drafts.
  int32_t* accepted = nullptr;          // [slots] The drafts after those that have been accepted.
  int32_t* tokens = nullptr;            // [slots, max_tokens] The prompt, then what was generated.
  int32_t* pages = nullptr;             // [slots, max_pages] Block ids.
  int32_t* blocks = nullptr;            // [slots, state_blocks] Block ids, of snapshots too.
  SamplerSettings* settings = nullptr;  // [slots]
  std::byte* arena = nullptr;
  int64_t block_bytes = 0;
  int32_t max_tokens = 0;  // More than any position, so that a last row's draw has a place.
  int32_t max_pages = 0;
  int32_t state_blocks = 0;

  PLAIT_HOST_DEVICE int32_t& token(int slot, int position) const {
    return tokens[int64_t{slot} * max_tokens + position];
  }

  // A paged declaration's bytes for positions [64 · index, 64 · index + 64).
  PLAIT_HOST_DEVICE std::byte* page(PagedState state, int slot, int index) const {
    return arena + pages[int64_t{slot} * max_pages + index] * block_bytes + state.offset_bytes;
  }

  PLAIT_HOST_DEVICE std::byte* unit(FixedState state, int slot, int index) const {
    const int packed = state.first_unit + index;
    const int32_t block =
        blocks[int64_t{slot} * state_blocks + state.first_block + packed / state.units_per_block];
    return arena + block * block_bytes + int64_t{packed % state.units_per_block} * state.unit_bytes;
  }

  // A slot's row of one table, as 32-bit words.
  PLAIT_HOST_DEVICE int32_t* words(SlotTable table, int slot) const {
    switch (table) {
      case SlotTable::kTokens:
        return &token(slot, 0);
      case SlotTable::kPages:
        return pages + int64_t{slot} * max_pages;
      case SlotTable::kStateBlocks:
        return blocks + int64_t{slot} * state_blocks;
      case SlotTable::kSettings:
        break;
    }
    return reinterpret_cast<int32_t*>(settings + slot);
  }
};

}  // namespace plait
