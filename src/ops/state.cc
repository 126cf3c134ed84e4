#include "ops/state.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/portable.h"

namespace plait {

StateLayout::StateLayout(const std::vector<StateDecl>& decls) : places_(decls.size()) {
  constexpr size_t kAlignmentBytes = 256;
  std::map<size_t, std::vector<size_t>> fixed_by_unit_bytes;
  for (size_t id = 0; id < decls.size(); ++id) {
    const StateDecl& decl = decls[id];
    PLAIT_CHECK(decl.unit_bytes > 0 && decl.units > 0 && kPageTokens % decl.ratio == 0);
    if (decl.kind == StateKind::kPaged) {
      places_[id] = {.is_paged = true, .paged = {static_cast<int64_t>(block_bytes_)}};
      block_bytes_ += round_up(decl.unit_bytes * (kPageTokens / decl.ratio), kAlignmentBytes);
    } else {
      fixed_by_unit_bytes[round_up(decl.unit_bytes, kAlignmentBytes)].push_back(id);
    }
  }
  if (!fixed_by_unit_bytes.empty()) {
    block_bytes_ = std::max(block_bytes_, fixed_by_unit_bytes.rbegin()->first);
  }
  for (const auto& [unit_bytes, ids] : fixed_by_unit_bytes) {
    const auto units_per_block = static_cast<int32_t>(block_bytes_ / unit_bytes);
    int32_t units = 0;
    for (const size_t id : ids) {
      places_[id].fixed = {state_blocks_, units, units_per_block, static_cast<int32_t>(unit_bytes)};
      units += decls[id].units;
    }
    state_blocks_ += ceil_div(units, units_per_block);
  }
}

PagedState StateLayout::paged(StateId id) const {
  PLAIT_CHECK(places_.at(id).is_paged);
  return places_[id].paged;
}

FixedState StateLayout::fixed(StateId id) const {
  PLAIT_CHECK(!places_.at(id).is_paged);
  return places_[id].fixed;
}

}  // namespace plait
