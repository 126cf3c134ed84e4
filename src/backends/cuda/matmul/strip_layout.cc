#include "backends/cuda/matmul/strip_layout.h"

#include <algorithm>
#include <utility>

namespace plait::cuda {
namespace {

std::optional<StripLayout> fit_within(const StripLayout::Work& work, int depth, int limit_bytes) {
  constexpr int kFloatBytes = sizeof(float);
  StripLayout layout{.used_blocks = work.blocks, .octets = ceil_div(work.blocks, 8)};
  layout.octets_inverse = 0x7fffffffU / layout.octets + 1;
  const PackedMatrix& weight = work.weight;
  layout.line_bytes = weight.expanded
                          ? round_up(work.blocks, 2) * 2 * weight.pieces.cols() + kInputPadBytes
                          : layout.octets * StripLayout::kOctetBytes;
  const int scale_bytes = weight.input.bytes() || weight.pieces.format == WeightFormat::kFP8Block
                              ? kFloatBytes * layout.blocks()
                              : 0;
  layout.depth = std::min(depth, ceil_div(work.strips * layout.octets, 2));
  layout.operands = layout.depth * StripLayout::kSlotPieces * weight.pieces.bytes;
  layout.control = layout.operands + work.lines * layout.line_bytes;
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
  // With under half of the memory, the next kernel can start its own fetches beside this one. Those
  // that are not gated may also have a mixer's small blocks between them.
  const int half = all / 2 - (work.together > 1 ? 512 : work.weight.expanded ? 5 << 10 : 6 << 10);
  for (const auto& [limit_bytes, depth] :
       {std::pair{half, kMaxDepth}, {half, 2}, {all, kMaxDepth}, {all, 2}}) {
    if (const auto layout = fit_within(work, depth, limit_bytes)) return layout;
  }
  return std::nullopt;
}

Launch StripLayout::launch(const Queue& queue, int blocks, int bytes) {
  return {.grid = dim3(std::max(blocks, queue.sm_count())),
          .threads = kStripThreads,
          .shared_bytes = std::max<size_t>(bytes, queue.max_shared_bytes() / 3 + 1024)};
}

}  // namespace plait::cuda
