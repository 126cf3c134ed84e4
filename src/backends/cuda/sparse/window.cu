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

__global__ void make_kernel(const __grid_constant__ Windows windows) {
  using Latent = WarpVector<kLatentWidth>;
  const auto& [args, batch, fresh] = windows;
  const EntryFormat& format = args.ring.format;
  allow_next();
  const int row = min(own_index(), args.kv.rows - 1);
  const RowInfo info = batch.rows[row];
  const bool kept = row < batch.shape.generating_rows && info.slot != kPaddingSlot &&
                    !batch.shape.replays() && !args.whole_block;
  std::byte* in_ring = kept ? args.ring.entry(batch.slots, info.slot, info.position) : nullptr;
  const Turn turn(args.frequencies, info.position);
  const Latent weights = Latent::weights_of(args.kv_norm);
  wait_for_previous();
  if (row < own_index()) return;
  Latent u;
  load_values(element_of<uint16_t>(args.kv, row, Latent::col()), u.values);
  u.normalize(args.kv_norm, weights);
  u.turn(turn);
  if (kept) Latent(u).store(format.rounding, EntryPlace::whole(format, in_ring));
  u.store(format.rounding, EntryPlace::whole(format, windows.of_row(row)));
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
  queue.launch(make_kernel, by_warp(windows.args.kv.rows), windows);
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
