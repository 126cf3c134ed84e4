// Draws, filters, scores and lists of the best. Contracts: ops/sample.h and ops/best_logits.h.
//
// A work-group takes a row. Most draws need only the best few tokens, so for those a long row is
// first cut down by a work-group for each span of it. The only sum of floats is a score's: each
// work-item's tokens first to last, and then Thread::sum_group.
#include "backends/xpu/sycl/kernels.h"
#include "backends/xpu/sycl/queue.h"
#include "backends/xpu/sycl/sampling/search.h"

namespace plait::xpu {
namespace {

// ⌈share · total⌉, exactly, for a share from 0 to 1.
uint64_t share_of(float share, uint64_t total) {
  const auto bits = std::bit_cast<uint32_t>(share);
  const uint64_t fraction = uint64_t{bits | 0x800000U} << 40;
  const auto shift = static_cast<int>(126 - (bits >> 23));  // share = fraction / 2^(64 + shift)
  if (shift >= 64) return 1;
  const uint64_t high = sycl::mul_hi(fraction, total);
  const bool rest = fraction * total != 0 || high >> shift << shift != high;
  return (high >> shift) + (rest ? 1 : 0);
}

// Steps 2 and 3, at a temperature above 0.
class Kept {
 public:
  Kept(Thread thread, const Search& search, const SamplerSettings& settings, int vocabulary)
      : best_(search.best()), temperature_(settings.temperature), min_p_(settings.min_p) {
    if (settings.top_k > 0 && settings.top_k < vocabulary) least_ = search.cut(settings.top_k);
    if (settings.top_p >= 1) return;
    const auto mass = [&](Rank rank) {
      return has(rank) ? static_cast<uint64_t>(sycl::exp(z(rank)) * kMassOne) : 0;
    };
    uint64_t total = 0;
    search.tokens().for_each(thread, [&](Rank rank) { total += mass(rank); });
    total = sycl::reduce_over_group(thread.group(), total, sycl::plus<uint64_t>());
    least_ = std::max(least_, search.cut(share_of(settings.top_p, total), mass));
  }

  float z(Rank rank) const { return gap(logit_of(rank), logit_of(best_)) / temperature_; }
  bool has(Rank rank) const {
    return rank == best_ || (rank >= least_ && (min_p_ == 0 || sycl::exp(z(rank)) >= min_p_));
  }

 private:
  Rank best_;
  float temperature_;
  float min_p_;
  Rank least_ = kAfterAll;
};

// How many of the leaders come before one.
template <typename Before>
int place_among(std::span<const Rank> leaders, const Before& before) {
  int place = 0;
  for (const Rank other : leaders) place += before(other) ? 1 : 0;
  return place;
}

// Lists `count(row)` tokens of each span, or leaves the row's lists alone if that is 0. If
// `sound` is not empty, it gets whether each span is, and a NaN counts as it does in a draw.
template <typename Count>
void list_spans(Queue& queue, const ListBestArgs& args, Tensor sound, const Count& count_of) {
  const int spans = args.lists.cols / best_list_words(1);
  queue.launch({spans, args.logits.rows}, kMostSubGroups, [=](Thread thread) {
    auto& memory = thread.local<Search::Memory>();
    const int count = count_of(thread.y());
    if (count == 0) return;
    const int first = thread.x() * kBestSpan;
    const Tokens span{args.logits.row<float>(thread.y()) + first, args.first_token + first,
                      std::clamp(args.logits.cols - first, 0, +kBestSpan), nullptr,
                      sound.empty() ? INFINITY : -INFINITY};
    if (!sound.empty()) {
      const bool all = span.sound(thread);
      if (thread.index() == 0) sound.row<int32_t>(thread.y())[thread.x()] = all ? 1 : 0;
    }
    const std::span leaders = Search(thread, memory, span).leaders(count);
    TokenLogit* list = args.lists.row<TokenLogit>(thread.y()) + thread.x() * kBestTokens;
    if (thread.index() < std::ssize(leaders)) {
      const Rank own = leaders[thread.index()];
      list[place_among(leaders, [&](Rank other) { return id_of(other) < id_of(own); })] = {
          id_of(own), logit_of(own)};
    } else if (thread.index() < kBestTokens) {
      list[thread.index()] = {-1, 0};
    }
  });
}

}  // namespace

void sample(Queue& queue, const SampleArgs& args) {
  const Batch batch = *args.batch;
  const int vocabulary = args.logits.cols;
  auto scope = queue.scratch().scope();
  const Tensor lists = vocabulary > kBestSpan
                           ? scope.take(args.logits.rows, best_list_words(vocabulary), DType::kI32)
                           : Tensor();
  const Tensor sound_spans = scope.take(lists.rows, lists.cols / best_list_words(1), DType::kI32);
  list_spans(queue, {args.logits, 0, lists}, sound_spans, [=](int i) {
    const int slot = batch.rows[batch.sample_rows[i]].slot;
    if (slot == kPaddingSlot || !draws_among_best(batch.slots.settings[slot])) return 0;
    return batch.slots.settings[slot].temperature == 0 ? 1 : batch.slots.settings[slot].top_k;
  });
  queue.launch({batch.shape.samples}, kMostSubGroups, [=](Thread thread) {
    auto& memory = thread.local<Search::Memory>();
    const RowInfo row = batch.rows[batch.sample_rows[thread.x()]];
    if (row.slot == kPaddingSlot) return;
    const SamplerSettings& settings = batch.slots.settings[row.slot];
    const Tokens tokens =
        !lists.empty() && draws_among_best(settings)
            ? Tokens{.count = lists.cols / 2, .list = lists.row<TokenLogit>(thread.x())}
            : Tokens{.logits = args.logits.row<float>(thread.x()), .count = vocabulary};
    const Search search(thread, memory, tokens);
    const int position = row.position + 1;
    Rank drawn = kAfterAll;
    if (settings.temperature == 0) {
      drawn = search.best();
    } else {
      const Kept kept(thread, search, settings, vocabulary);
      tokens.for_each(thread, [&](Rank rank) {
        if (!kept.has(rank)) return;
        const float noise = gumbel_noise(settings.key, position, id_of(rank));
        drawn = std::max(drawn, rank_of(kept.z(rank) + noise, id_of(rank)));
      });
      drawn = thread.max_group(drawn);
    }
    bool sound = tokens.list != nullptr || tokens.sound(thread);
    if (thread.index() != 0) return;
    for (int span = 0; tokens.list != nullptr && span < sound_spans.cols; ++span)
      sound &= sound_spans.row<int32_t>(thread.x())[span] != 0;
    batch.slots.token(row.slot, position) = id_of(drawn);
    args.tokens[thread.x()] = sound ? id_of(drawn) : kUnsoundDraw;
  });
}

void filter(Queue& queue, const FilterArgs& args) {
  queue.launch({args.batch->shape.samples}, kMostSubGroups,
               [=, batch = *args.batch](Thread thread) {
                 auto& memory = thread.local<Search::Memory>();
                 const int slot = batch.rows[batch.sample_rows[thread.x()]].slot;
                 if (slot == kPaddingSlot || batch.slots.settings[slot].temperature == 0) return;
                 const SamplerSettings& settings = batch.slots.settings[slot];
                 float* logits = args.logits.row<float>(thread.x());
                 const Tokens tokens{.logits = logits, .count = args.logits.cols};
                 const Kept kept(thread, Search(thread, memory, tokens), settings, tokens.count);
                 tokens.for_each(thread, [&](Rank rank) {
                   float& logit = logits[id_of(rank)];
                   logit = kept.has(rank) ? or_lowest(logit) / settings.temperature : -INFINITY;
                 });
               });
}

void score(Queue& queue, const ScoreArgs& args) {
  queue.launch({args.logits.rows}, kMostSubGroups, [=, batch = *args.batch](Thread thread) {
    auto& memory = thread.local<Search::Memory>();
    const bool prompt = args.first_prompt_row >= 0;
    const RowInfo row =
        batch.rows[prompt ? args.first_prompt_row + thread.x() : batch.sample_rows[thread.x()]];
    if (row.slot == kPaddingSlot) return;
    const SamplerSettings& settings = batch.slots.settings[row.slot];
    const int wanted = prompt ? settings.prompt_logprobs : settings.logprobs;
    if (wanted == kNoLogprobs) return;

    const float* logits = args.logits.row<float>(thread.x());
    const Search search(thread, memory, {.logits = logits, .count = args.logits.cols});
    const float best = logit_of(search.best());
    const int actual = batch.slots.token(row.slot, row.position + 1);
    const float actual_logit = or_lowest(logits[actual]);
    float mass = 0;
    int above = 0;
    search.tokens().for_each(thread, [&](Rank rank) {
      mass += sycl::exp(gap(logit_of(rank), best));
      above += logit_of(rank) > actual_logit ? 1 : 0;
    });
    const float log_mass = sycl::log(thread.sum_group(mass));
    above = sycl::reduce_over_group(thread.group(), above, sycl::plus<int>());
    const auto entry = [&](int token) {
      const float logit = or_lowest(logits[token]);
      return TokenLogprob{token, args.as_logits ? logit : gap(logit, best) - log_mass};
    };

    TokenScore& result = args.scores[thread.x()];
    const int count = std::min(wanted, args.logits.cols);
    if (thread.index() == 0) {
      result.actual = entry(actual);
      result.rank = 1 + above;
      result.top_count = count;
    }
    if (!prompt && settings.lists != 0) {
      if (thread.index() < count)
        result.top[thread.index()] = entry(settings.listed[thread.index()]);
    } else if (count > 0) {
      const std::span leaders = search.leaders(count);
      if (thread.index() >= count) return;
      const Rank own = leaders[thread.index()];
      result.top[place_among(leaders, [&](Rank other) { return other > own; })] = entry(id_of(own));
    }
  });
}

void list_best(Queue& queue, const ListBestArgs& args) {
  list_spans(queue, args, {}, [](int) { return kBestTokens; });
}

void spread_best(Queue& queue, const SpreadBestArgs& args) {
  queue.for_each(args.out.rows, args.out.cols,
                 [=](int row, int token) { args.out.row<float>(row)[token] = -INFINITY; });
  queue.for_each(args.out.rows, args.lists.cols / 2, [=](int row, int i) {
    const TokenLogit entry = args.lists.row<TokenLogit>(row)[i];
    if (entry.token >= 0) args.out.row<float>(row)[entry.token] = entry.logit;
  });
}

// A work-group for each sequence, and a sub-group for each candidate in turn.
void select_drafts(Queue& queue, const SelectDraftsArgs& args) {
  static_assert(kMostCandidates <= kBestTokens);
  queue.launch({args.batch->shape.seqs}, kMostSubGroups, [=, batch = *args.batch](Thread thread) {
    auto& memory = thread.local<Search::Memory>();
    const SeqInfo seq = batch.seqs[thread.x()];
    if (seq.rows == 1) return;
    const SamplerSettings& settings = batch.slots.settings[seq.slot];
    const int64_t width = args.context.cols;
    int token = batch.slots.token(seq.slot, seq.start);
    for (int i = 1; i < seq.rows; ++i) {
      const Tokens tokens{.logits = args.logits.row<float>(seq.first_row + i),
                          .count = args.logits.cols};
      const std::span candidates = Search(thread, memory, tokens).leaders(args.candidates);
      const uint16_t* context = args.context.row<uint16_t>(seq.first_row + i);
      Rank best = kAfterAll;
      for (int c = thread.sub_group(); c < std::ssize(candidates); c += kMostSubGroups) {
        const int id = id_of(candidates[c]);
        float sum = 0;
        for (int j = thread.lane(); j < width; j += kLanes) {
          sum += bf16_to_float(args.predecessor[token * width + j]) * bf16_to_float(context[j]) *
                 bf16_to_float(args.successor[id * width + j]);
        }
        float merit = logit_of(candidates[c]) + thread.sum_lanes(sum);
        if (settings.temperature > 0)
          merit = merit / settings.temperature + gumbel_noise(settings.key, seq.start + i, id);
        best = std::max(best, rank_of(merit, id));
      }
      token = id_of(thread.max_group(best));
      if (thread.index() == 0) batch.slots.token(seq.slot, seq.start + i) = token;
    }
  });
}

}  // namespace plait::xpu
