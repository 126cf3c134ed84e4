// A ring has room for a sequence's drafts beside its window. So unless a step replays, its
// generating rows go there at once, and a decode step needs no second kernel.
#include <algorithm>

#include "backends/cuda/sparse/entries.cuh"
#include "backends/cuda/sparse/window.h"

namespace plait::cuda::sparse {
namespace {

constexpr int kSnapshotsAtOnce = 16;

struct KeepParams {
  Windows windows;
  int first_seq;
  bool to_snapshots;
  Snapshot snapshots[kSnapshotsAtOnce];
};

PLAIT_HOST_DEVICE int rows_kept_at_once(const Windows& windows) {
  const StepShape& shape = windows.batch.shape;
  if (shape.replays() || windows.args.whole_block) return 0;
  return shape.generating_rows < windows.args.kv.rows ? shape.generating_rows
                                                      : windows.args.kv.rows;
}

// A warp for each row, and then another for each that may go to its ring.
__global__ void make_kernel(const __grid_constant__ Windows windows) {
  using Latent = WarpVector<kLatentWidth>;
  const auto& [args, batch, fresh] = windows;
  const EntryFormat& format = args.ring.format;
  allow_next();
  const bool to_ring = own_index() >= args.kv.rows;
  const int row = own_index() - (to_ring ? args.kv.rows : 0);
  if (to_ring && row >= rows_kept_at_once(windows)) return wait_for_previous();
  const RowInfo info = batch.rows[row];
  if (to_ring && info.slot == kPaddingSlot) return wait_for_previous();
  std::byte* entry =
      to_ring ? args.ring.entry(batch.slots, info.slot, info.position) : windows.of_row(row);
  const Turn turn(args.frequencies, info.position);
  const Latent weights = Latent::weights_of(args.kv_norm);
  wait_for_previous();
  Latent u;
  load_values(element_of<uint16_t>(args.kv, row, Latent::col()), u.values);
  u.normalize(args.kv_norm, weights);
  u.turn(turn);
  u.store(format.rounding, EntryPlace::whole(format, entry));
}

// A warp for each entry, and along y, each snapshot or sequence.
__global__ void keep_kernel(const __grid_constant__ KeepParams p) {
  const auto& [args, batch, fresh] = p.windows;
  allow_next();
  const Snapshot snapshot = p.snapshots[p.to_snapshots ? blockIdx.y : 0];
  const int index =
      p.to_snapshots ? batch.rows[snapshot.row].seq : p.first_seq + static_cast<int>(blockIdx.y);
  const SeqInfo seq = batch.seqs[index];
  const int end = p.to_snapshots ? batch.rows[snapshot.row].position + 1 : seq.start + seq.rows;
  const int position = end - 1 - own_index();
  const bool outdone = index + 1 < batch.shape.seqs && batch.seqs[index + 1].slot == seq.slot;
  wait_for_previous();
  if (seq.slot == kPaddingSlot || position < args.kept_at(seq, end).first ||
      own_index() >= args.ring.entries())
    return;
  if (!p.to_snapshots && (outdone || position < seq.start)) return;
  const auto* from = reinterpret_cast<const uint4*>(p.windows.at(seq, position));
  auto* to = reinterpret_cast<uint4*>(
      args.ring.entry(batch.slots, p.to_snapshots ? snapshot.slot : seq.slot, position));
  for (int piece = lane_id(); piece < args.ring.format.bytes() / 16; piece += kWarpSize)
    to[piece] = from[piece];
}

}  // namespace

void make_entries(Queue& queue, const Windows& windows) {
  queue.launch(make_kernel, by_warp(windows.args.kv.rows + rows_kept_at_once(windows)), windows);
}

void keep_entries(Queue& queue, const Windows& windows) {
  if (windows.args.whole_block) return;
  const StepShape& shape = windows.batch.shape;
  Launch launch = by_warp(windows.args.ring.entries());
  KeepParams params{windows, shape.replays() ? 0 : shape.generating_seqs, true};
  for (std::span left = windows.batch.snapshots; !left.empty();
       left = left.subspan(launch.grid.y)) {
    launch.grid.y = std::min<size_t>(left.size(), kSnapshotsAtOnce);
    std::copy_n(left.begin(), launch.grid.y, params.snapshots);
    queue.launch(keep_kernel, launch, params);
  }
  params.to_snapshots = false;
  launch.grid.y = shape.seqs - params.first_seq;
  queue.launch(keep_kernel, launch, params);
}

}  // namespace plait::cuda::sparse
