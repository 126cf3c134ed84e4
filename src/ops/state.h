// What a sequence keeps between steps, and where that lies.
//
// Layers declare their state. One arena of equal blocks holds all of it: a block is either one page
// of every paged declaration, or a share of one sequence's ring and recurrent state. What the bytes
// of a page or unit mean is up to the back end, and a block holds garbage when it is handed out.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace plait {

inline constexpr int kPageTokens = 64;

enum class StateKind : uint8_t {
  kPaged,      // Grows: an entry for every `ratio` tokens.
  kRing,       // The last few tokens.
  kRecurrent,  // A summary of all tokens, which cannot be cut back.
};

// How the state lies across context-parallel ranks.
enum class StateSpread : uint8_t { kSharded, kReplicated };

struct StateDecl {
  StateKind kind = StateKind::kPaged;
  StateSpread spread = StateSpread::kReplicated;
  size_t unit_bytes = 0;  // Paged: one entry. Otherwise a piece that must be contiguous.
  int units = 1;          // Ring and recurrent: how many such pieces.
  int ratio = 1;          // Paged: divides kPageTokens.
};

// Where a paged declaration lies within each page's block.
struct PagedState {
  int64_t offset_bytes = 0;
};

// Where the units of a ring or recurrent declaration lie among a sequence's state blocks.
struct FixedState {
  int32_t first_block = 0;
  int32_t first_unit = 0;  // Among all units of this size, which are packed together.
  int32_t units_per_block = 1;
  int32_t unit_bytes = 0;
};

// The index of a declaration.
using StateId = int;

// Pages and units start on multiples of 256 bytes.
class StateLayout {
 public:
  explicit StateLayout(const std::vector<StateDecl>& decls);

  size_t block_bytes() const { return block_bytes_; }
  // The blocks that a sequence holds whatever its length.
  int state_blocks() const { return state_blocks_; }

  PagedState paged(StateId id) const;
  FixedState fixed(StateId id) const;

 private:
  struct Place {
    bool is_paged = false;
    PagedState paged;
    FixedState fixed;
  };

  std::vector<Place> places_;
  size_t block_bytes_ = 0;
  int state_blocks_ = 0;
};

}  // namespace plait
