// pool_groups, store_entries and turn_queries: a warp for each vector.
#include "backends/cuda/kernels.h"
#include "backends/cuda/sparse/entries.cuh"

namespace plait::cuda {
namespace {

using namespace sparse;
using Latent = WarpVector<kLatentWidth>;

// The warp of a sequence's first row is the only one that reads the state, so it also writes it.
__device__ void keep_open_groups(const PoolGroupsArgs& args, const Batch& batch,
                                 const SeqInfo& seq) {
  for (int at = args.open.first_kept(seq); at < seq.start + seq.rows; at += 2) {
    for (int col = Latent::col(); col < 2 * kLatentWidth; col += kLatentWidth) {
      Latent part;
      load_values(element_of<float>(args.x, seq.first_row + at - seq.start, col), part.values);
      store_values(args.open.entry(batch.slots, seq.slot, at) + col, part.values);
    }
  }
}

__global__ void pool_kernel(const __grid_constant__ WithBatch<PoolGroupsArgs> p) {
  const auto& [args, batch] = p;
  allow_next();
  const int row = min(own_index(), args.x.rows - 1);
  const RowInfo info = batch.rows[row];
  const SeqInfo seq = batch.seqs[info.seq];
  const Latent weights = Latent::weights_of(args.norm);
  wait_for_previous();
  if (row < own_index()) return;
  Latent out{};
  if (PagedEntries{.ratio = args.ratio}.completed_by(info)) {
    const float* own = element_of<float>(args.x, row, Latent::col());
    load_values(own, out.values);
    if (args.ratio == 2) {
      const float* before =
          info.position > seq.start
              ? own - args.x.stride
              : args.open.entry(batch.slots, info.slot, info.position - 1) + Latent::col();
      Latent values, gates, own_gates;
      load_values(before, values.values);
      load_values(before + kLatentWidth, gates.values);
      load_values(own + kLatentWidth, own_gates.values);
#pragma unroll
      for (int i = 0; i < Latent::kEach; ++i) {
        const float lead = own_gates.values[i] - gates.values[i];
        out.values[i] = sigmoid(lead) * out.values[i] + sigmoid(-lead) * values.values[i];
      }
    }
    out.normalize(args.norm, weights);
  }
  store_values(element_of<uint16_t>(args.out, row, Latent::col()), out.values);
  if (args.ratio == 2 && info.slot != kPaddingSlot && row == seq.first_row)
    keep_open_groups(args, batch, seq);
}

template <int kWidth>
__global__ void store_kernel(const __grid_constant__ WithBatch<StoreEntriesArgs> p) {
  const auto& [args, batch] = p;
  const PagedEntries& entries = args.entries;
  allow_next();
  const int row = min(own_index(), args.x.rows - 1);
  const RowInfo info = batch.rows[row];
  const int entry = info.position / entries.ratio;
  if (row < own_index() || !entries.completed_by(info) || !entries.deal.owns(entry))
    return wait_for_previous();
  const int own = entries.deal.local(entry);
  const EntryPlace place =
      kWidth == kIndexWidth
          ? EntryPlace::of_key(entries, batch.slots, info.slot, own)
          : EntryPlace::whole(entries.format, entries.entry(batch.slots, info.slot, own));
  const Turn turn(args.frequencies, entry * entries.ratio);
  const auto weights = WarpVector<kWidth>::weights_of(args.norm);
  wait_for_previous();
  WarpVector<kWidth> x;
  load_values(element_of<uint16_t>(args.x, row, x.col()), x.values);
  x.normalize(args.norm, weights);
  x.turn(turn);
  x.store(entries.format.rounding, place);
}

template <int kHeadsAtOnce>
__global__ void turn_kernel(const __grid_constant__ WithBatch<TurnQueriesArgs> p) {
  using Head = WarpVector<kIndexWidth>;
  const TurnQueriesArgs& args = p.args;
  allow_next();
  const int heads = args.q.cols / kIndexWidth;
  const int row = min(own_index() / ceil_div(heads, kHeadsAtOnce), args.q.rows - 1);
  const int first = (own_index() - row * ceil_div(heads, kHeadsAtOnce)) * kHeadsAtOnce;
  const Turn turn(args.frequencies, p.batch.rows[row].position);
  wait_for_previous();
  uint16_t* q = element_of<uint16_t>(args.q, row, first * kIndexWidth + Head::col());
  Head all[kHeadsAtOnce];
#pragma unroll
  for (int i = 0; i < kHeadsAtOnce; ++i) {
    if (first + i < heads) load_values(q + i * kIndexWidth, all[i].values);
  }
#pragma unroll
  for (int i = 0; i < kHeadsAtOnce; ++i) {
    if (first + i >= heads) break;
    Head& head = all[i];
    head.turn(turn);
    if (args.rounding != Rounding::kNone) {
#pragma unroll
      for (float& value : head.values) value = round_bf16(value);
      const float scale = from_e8m0(head.scale_down(Rounding::kF4));
#pragma unroll
      for (float& value : head.values) {
        const uint32_t code = e2m1_code(value);
        value = __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126F * scale;
      }
    }
    store_values(q + i * kIndexWidth, head.values);
  }
}

}  // namespace

void pool_groups(Queue& queue, const PoolGroupsArgs& args) {
  queue.launch(pool_kernel, by_warp(args.x.rows), WithBatch<PoolGroupsArgs>{args, *args.batch});
}

void store_entries(Queue& queue, const StoreEntriesArgs& args) {
  PLAIT_CHECK(args.x.dtype == DType::kBF16);
  queue.launch(args.x.cols == kIndexWidth ? store_kernel<kIndexWidth> : store_kernel<kLatentWidth>,
               by_warp(args.x.rows), WithBatch<StoreEntriesArgs>{args, *args.batch});
}

void turn_queries(Queue& queue, const TurnQueriesArgs& args) {
  // Few rows want the least delay, and many want many loads at once.
  const int at_once = args.q.rows <= queue.sm_count() ? 1 : 4;
  queue.launch(at_once == 1 ? turn_kernel<1> : turn_kernel<4>,
               by_warp(args.q.rows * ceil_div(args.q.cols / kIndexWidth, at_once)),
               WithBatch<TurnQueriesArgs>{args, *args.batch});
}

}  // namespace plait::cuda
