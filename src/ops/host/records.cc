// The ops of ops/records.h and ops/indexer.h.
#include <algorithm>
#include <array>
#include <numeric>
#include <tuple>

#include "ops/host/rows.h"
#include "ops/host_backend.h"

namespace plait {
namespace {

using namespace host;

void pool_row(const PoolGroupsArgs& args, int row, Floats out) {
  const Batch& batch = *args.batch;
  const RowInfo& info = batch.rows[row];
  const float* own = args.x.row<float>(row);
  if (!PagedEntries{.ratio = args.ratio}.completed_by(info)) {
    std::ranges::fill(out, 0);
    return;
  }
  std::copy_n(own, kLatentWidth, out.begin());
  if (args.ratio == 2) {
    const float* before = info.position > batch.seqs[info.seq].start
                              ? args.x.row<float>(row - 1)
                              : args.open.entry(batch.slots, info.slot, info.position - 1);
    for (int i = 0; i < kLatentWidth; ++i) {
      const float lead = own[kLatentWidth + i] - before[kLatentWidth + i];
      out[i] = sigmoid(lead) * own[i] + sigmoid(-lead) * before[i];
    }
  }
  normalize(out, args.norm);
}

void choose_row(const ChooseEntriesArgs& args, int row) {
  const int count = args.count(args.eligible.batch->rows[args.eligible.first_row + row]);
  const int size = args.scores_each();
  const int kept = std::min(count, args.out.cols);
  const float* scores = args.scores.row<float>(row);
  const auto rank = [&](int32_t i) {
    const bool pinned = args.by_blocks > 0 && i == count - 1;
    float best = -INFINITY;
    for (int j = i * size; !pinned && j < (i + 1) * size; ++j) best = std::max(best, scores[j]);
    return std::tuple(!pinned, -best, i);
  };
  const std::span order(args.work.row<int32_t>(row), count);
  std::iota(order.begin(), order.end(), 0);
  if (kept < count) std::ranges::nth_element(order, order.begin() + kept, {}, rank);
  std::ranges::sort(order.first(kept));
  for (int i = 0; i < args.out.cols; ++i) {
    args.out.row<int32_t>(row)[i] = i < kept ? args.id(row, order[i]) : kNoEntry;
    if (i < kept && !args.merits.empty())
      args.merits.row<float>(row)[i] = -std::get<1>(rank(order[i]));
  }
}

void merge_row(const MergeChoicesArgs& args, int row) {
  struct Choice {
    int32_t id;
    float merit;
  };
  const Eligible& eligible = args.eligible;
  const int visible = eligible.keys.visible(eligible.batch->rows[eligible.first_row + row]);
  const int pinned = args.by_blocks > 0 ? ceil_div(visible, args.by_blocks) - 1 : kNoEntry;
  auto* all = args.work.row<Choice>(row);
  Choice* end = all;
  for (int rank = 0; rank < args.ids.count; ++rank) {
    const int32_t* ids = args.ids[rank].row<int32_t>(row);
    for (int i = 0; i < args.out.cols && ids[i] != kNoEntry; ++i)
      *end++ = {ids[i], ids[i] == pinned ? 0 : args.merits[rank].row<float>(row)[i]};
  }
  std::ranges::sort(all, end, {}, [](const Choice& c) { return std::pair(c.id, -c.merit); });
  end = std::ranges::unique(all, end, {}, &Choice::id).begin();
  const auto kept = std::min<ptrdiff_t>(end - all, args.out.cols);
  std::ranges::nth_element(all, all + kept, end, {}, [&](const Choice& c) {
    return std::tuple(c.id != pinned, -c.merit, c.id);
  });
  std::ranges::sort(all, all + kept, {}, &Choice::id);
  for (int i = 0; i < args.out.cols; ++i)
    args.out.row<int32_t>(row)[i] = i < kept ? all[i].id : kNoEntry;
}

}  // namespace

void HostBackend::pool_groups(const PoolGroupsArgs& args) {
  for_each(pool(), scratch(), args.x.rows, kLatentWidth, [&](int row, float* memory) {
    pool_row(args, row, Floats(memory, kLatentWidth));
    write_row(args.out, row, Floats(memory, kLatentWidth));
  });
  if (args.ratio == 1 || scratch().measuring()) return;
  const Batch& batch = *args.batch;
  for (const SeqInfo& seq : std::span(batch.seqs, batch.shape.seqs)) {
    if (seq.slot == kPaddingSlot) continue;
    for (int at = args.open.first_kept(seq); at < seq.start + seq.rows; at += 2) {
      read_row(args.x, seq.first_row + at - seq.start, args.open.entry(batch.slots, seq.slot, at));
    }
  }
}

void HostBackend::store_entries(const StoreEntriesArgs& args) {
  const PagedEntries& entries = args.entries;
  for_each(pool(), scratch(), args.x.rows, args.x.cols, [&](int row, float* memory) {
    const RowInfo& info = args.batch->rows[row];
    const int entry = info.position / entries.ratio;
    if (!entries.completed_by(info) || !entries.deal.owns(entry)) return;
    const Floats x = read_row(args.x, row, memory);
    normalize(x, args.norm);
    turn(x, args.x.cols, args.frequencies, entry * entries.ratio);
    entries.format.encode(x.data(),
                          entries.entry(args.batch->slots, info.slot, entries.deal.local(entry)));
  });
}

void HostBackend::turn_queries(const TurnQueriesArgs& args) {
  for_each(pool(), scratch(), args.q.rows, args.q.cols, [&](int row, float* memory) {
    const Floats q = read_row(args.q, row, memory);
    turn(q, kIndexWidth, args.frequencies, args.batch->rows[row].position);
    write_row(args.q, row, q, args.rounding);
  });
}

void HostBackend::score_entries(const ScoreEntriesArgs& args) {
  const Eligible& eligible = args.eligible;
  const int shares = ceil_div(pool().threads(), args.q.rows);
  const float scale = 1 / std::sqrt(static_cast<float>(args.q.cols));
  for_each(pool(), scratch(), args.q.rows * shares, args.q.cols, [&](int task, float* q) {
    const int row = task / shares;
    const RowInfo& info = eligible.batch->rows[eligible.first_row + row];
    const int count = eligible.count(info);
    if (count <= args.enough) return;
    PLAIT_CHECK(count <= args.scores.cols);
    read_row(args.q, row, q);
    const int first = task % shares * ceil_div(count, shares);
    std::array<float, kIndexWidth> key;
    for (int i = first; i < std::min(count, first + ceil_div(count, shares)); ++i) {
      eligible.keys.format.decode(
          eligible.keys.entry(eligible.batch->slots, info.slot, eligible.entry(row, i)),
          key.data());
      float sum = 0;
      for (int head = 0; head < args.weights.cols; ++head) {
        sum += args.weights.row<float>(row)[head] *
               std::max(0.0F, dot(q + head * kIndexWidth, key.data(), kIndexWidth));
      }
      args.scores.row<float>(row)[i] = sum * scale;
    }
  });
}

void HostBackend::choose_entries(const ChooseEntriesArgs& args) {
  for_each(pool(), scratch(), args.out.rows, 0, [&](int row, float*) { choose_row(args, row); });
}

void HostBackend::merge_choices(const MergeChoicesArgs& args) {
  for_each(pool(), scratch(), args.out.rows, 0, [&](int row, float*) { merge_row(args, row); });
}

}  // namespace plait
