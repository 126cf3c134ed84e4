#include "ops/host_backend.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>

namespace plait {
namespace {

template <typename Args>
void run_each_sequence(const Scratch& scratch, const Args& args) {
  if (scratch.measuring()) return;
  for (int seq = 0; seq < args.batch.shape.generating_seqs; ++seq) args.run(seq);
}

float or_lowest(float logit) { return std::isnan(logit) ? -INFINITY : logit; }

// `order` is room for the vocabulary.
int32_t select_token(const SelectDraftsArgs& args, int row, std::span<int32_t> order) {
  const RowInfo& info = args.batch->rows[row];
  const SamplerSettings& settings = args.batch->slots.settings[info.slot];
  const float* logits = args.logits.row<float>(row);
  const std::span candidates = order.first(args.candidates);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::partial_sort(order, candidates.end(), {},
                            [&](int32_t c) { return std::pair(-or_lowest(logits[c]), c); });

  const int64_t rank = args.context.cols;
  const uint16_t* before =
      args.predecessor + args.batch->slots.token(info.slot, info.position - 1) * rank;
  const uint16_t* context = args.context.row<uint16_t>(row);
  return std::ranges::max(candidates, {}, [&](int32_t c) {
    float score = logits[c];
    for (int i = 0; i < rank; ++i) {
      score += bf16_to_float(before[i]) * bf16_to_float(context[i]) *
               bf16_to_float(args.successor[c * rank + i]);
    }
    if (settings.temperature > 0) {
      score = score / settings.temperature + gumbel_noise(settings.key, info.position, c);
    }
    return std::pair(or_lowest(score), -c);
  });
}

}  // namespace

void HostBackend::begin_step(const BeginStepArgs& args) {
  if (!scratch().measuring()) begin_step_on_host(args);
}

void HostBackend::adopt_step(const AdoptStepArgs& args) {
  if (!scratch().measuring()) adopt_step_on_host(args);
}

void HostBackend::narrow_step(const NarrowStepArgs& args) {
  if (scratch().measuring()) return;
  const Batch& batch = *args.narrowed;
  std::copy_n(args.whole->rows, batch.shape.generating_rows, batch.rows);
  std::copy_n(args.whole->seqs, batch.shape.generating_seqs, batch.seqs);
  int index = batch.shape.generating_seqs;
  for (const SeqInfo& seq : batch.prompts) {
    for (int i = 0; i < seq.rows; ++i) {
      const int position = seq.start + i;
      batch.rows[seq.first_row + i] = {seq.slot, position, batch.slots.token(seq.slot, position),
                                       index};
    }
    batch.seqs[index++] = seq;
  }
}

void HostBackend::begin_drafts(const BeginDraftsArgs& args) { run_each_sequence(scratch(), args); }
void HostBackend::take_drafts(const TakeDraftsArgs& args) { run_each_sequence(scratch(), args); }
void HostBackend::accept(const AcceptArgs& args) { run_each_sequence(scratch(), args); }

void HostBackend::look_up(const LookUpArgs& args) {
  if (scratch().measuring()) return;
  for (const SeqInfo& seq : std::span(args.batch.seqs, args.batch.shape.generating_seqs)) {
    if (seq.drafts == 0) continue;
    uint64_t best = 0;
    for (int end = 0; end < seq.start; ++end) best = std::max(best, args.merit(seq, end));
    args.propose(seq, best);
  }
}

void HostBackend::shift_rows(const ShiftRowsArgs& args) {
  if (scratch().measuring()) return;
  const Batch& batch = *args.batch;
  const int width = args.shape.width;
  for (int row = 0; row < batch.shape.rows; ++row) {
    const auto [slot, position, token, seq] = batch.rows[row];
    auto* out = args.out.row<uint16_t>(row);
    if (position == 0) {
      std::fill_n(out, width, 0);
    } else if (position == batch.seqs[seq].start) {
      std::copy_n(args.entry(batch.slots, slot, position - 1), width, out);
    } else {
      std::copy_n(args.x.row<uint16_t>(row - 1), width, out);
    }
  }
  for (int row = 0; row < args.x.rows; ++row) {
    const auto [slot, position, token, seq] = batch.rows[row];
    if (slot == kPaddingSlot || !args.keeps(batch.seqs[seq], position)) continue;
    std::copy_n(args.x.row<uint16_t>(row), width, args.entry(batch.slots, slot, position));
  }
}

void HostBackend::block_conv(const BlockConvArgs& args) {
  if (scratch().measuring()) return;
  const int width = args.x.cols;
  for (int row = 0; row < args.x.rows; ++row) {
    const RowInfo& info = args.batch->rows[row];
    const int before = info.slot == kPaddingSlot ? 0 : row - args.batch->seqs[info.seq].first_row;
    const uint16_t* delta = args.delta.row<uint16_t>(row);
    auto* out = args.out.row<uint16_t>(row);
    for (int c = 0; c < width; ++c) {
      float sum = 0;
      for (int j = 0; j < std::min(args.taps, before + 1); ++j) {
        const int at = j * width + c;
        sum += (args.base[at] + bf16_to_float(delta[at / args.group])) *
               bf16_to_float(args.x.row<uint16_t>(row - j)[c]);
      }
      out[c] = float_to_bf16(args.accumulate ? bf16_to_float(out[c]) + sum : sum);
    }
  }
}

void HostBackend::spread_logits(const SpreadLogitsArgs& args) {
  if (scratch().measuring()) return;
  for (int row = 0; row < args.out.rows; ++row) {
    const float* x = args.x.row<float>(row);
    std::transform(args.sources, args.sources + args.out.cols, args.out.row<float>(row),
                   [&](int32_t source) { return source < 0 ? -INFINITY : x[source]; });
  }
}

void HostBackend::add_logits(const AddLogitsArgs& args) {
  if (scratch().measuring()) return;
  for (int row = 0; row < args.out.rows; ++row) {
    float* out = args.out.row<float>(row);
    std::transform(out, out + args.out.cols, args.x.row<float>(row), out, std::plus());
  }
}

void HostBackend::select_drafts(const SelectDraftsArgs& args) {
  auto scope = scratch().scope();
  const std::span order(scope.take_array<int32_t>(args.logits.cols), args.logits.cols);
  if (scratch().measuring()) return;
  const Batch& batch = *args.batch;
  for (const SeqInfo& seq : std::span(batch.seqs, batch.shape.seqs)) {
    for (int i = 1; i < seq.rows; ++i) {
      batch.slots.token(seq.slot, seq.start + i) = select_token(args, seq.first_row + i, order);
    }
  }
}

}  // namespace plait
