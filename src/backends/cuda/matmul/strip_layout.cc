#include "backends/cuda/matmul/strip_layout.h"

#include <algorithm>

namespace plait::cuda {
namespace {

std::optional<StripLayout> fit_within(const StripLayout::Work& work, int depth, int limit_bytes) {
  constexpr int kFloatBytes = sizeof(float);
  StripLayout layout{.octets = ceil_div(work.blocks, 8)};
  const int scale_bytes = work.fp8 ? kFloatBytes * layout.blocks() : 0;
  layout.depth = std::min(depth, ceil_div(work.strips * layout.octets, 2));
  layout.operands = layout.depth * StripLayout::kSlotBytes;
  layout.control = layout.operands + work.lines * layout.octets * StripLayout::kOctetBytes;
  layout.line_scales = layout.control + static_cast<int>(sizeof(StripLayout::Control));
  layout.weight_scales = layout.line_scales + work.lines * scale_bytes;
  layout.partials = layout.weight_scales + work.strips * scale_bytes;

  const int strip_bytes = work.lines * kStripRows * layout.row_floats() * kFloatBytes;
  const int most = std::min({work.strips, kStripThreads / kStripRows / work.lines,
                             (limit_bytes - layout.partials) / strip_bytes});
  layout.round_strips = most - most % work.together;
  layout.bytes = layout.partials + layout.round_strips * strip_bytes;
  if (layout.round_strips <= 0) return std::nullopt;
  return layout;
}

}  // namespace

std::optional<StripLayout> StripLayout::fit(const Queue& queue, const Work& work) {
  const auto all = static_cast<int>(queue.max_shared_bytes());
  // With at most half of the memory, the next kernel can start its own fetches beside this one.
  for (const int limit_bytes : {all / 2 - 512, all}) {
    for (const int depth : {kMaxDepth, 2}) {
      if (const auto layout = fit_within(work, depth, limit_bytes)) return layout;
    }
  }
  return std::nullopt;
}

}  // namespace plait::cuda
