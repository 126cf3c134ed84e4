// A task is one row of logits. Nothing sorts the vocabulary: top-p draws a token, and draws again
// from those before it if the mass before it proves too great.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numbers>
#include <span>

#include "backends/cpu/ops.h"

namespace plait::cpu {
namespace {

// Below this z a token has no mass, and no noise can lift it to the first token.
constexpr float kNegligible = -28;

struct Candidate {
  float logit;
  int32_t token;
};

constexpr auto kBefore = [](const Candidate& a, const Candidate& b) {
  return a.logit != b.logit ? a.logit > b.logit : a.token < b.token;
};

Candidate candidate(const float* logits, int token) {
  return {std::isnan(logits[token]) ? -INFINITY : logits[token], token};
}

// The first `count` tokens, as a heap in `memory`.
std::span<Candidate> first_tokens(const Kernels& kernels, const float* logits, int vocabulary,
                                  int count, Candidate* memory) {
  const std::span heap(memory, count);
  if (count == 0) return heap;
  for (int token = 0; token < count; ++token) heap[token] = candidate(logits, token);
  std::make_heap(heap.begin(), heap.end(), kBefore);
  for (int token = count;; ++token) {
    token = kernels.find_above(logits, token, vocabulary, heap.front().logit);
    if (token == vocabulary) return heap;
    std::pop_heap(heap.begin(), heap.end(), kBefore);
    heap.back() = {logits[token], token};
    std::push_heap(heap.begin(), heap.end(), kBefore);
  }
}

template <typename Keep>
std::span<Candidate> keep_if(std::span<Candidate> candidates, const Keep& keep) {
  return {candidates.begin(), std::partition(candidates.begin(), candidates.end(), keep)};
}

class Draw {
 public:
  Draw(const Kernels& kernels, const SamplerSettings& settings, int position, Candidate first)
      : kernels_(kernels), settings_(settings), position_(position), first_(first) {}

  int from(const float* logits, int vocabulary, Candidate* memory) const {
    std::span<Candidate> kept;
    if (settings_.top_k > 0 && settings_.top_k < vocabulary) {
      kept = first_tokens(kernels_, logits, vocabulary, settings_.top_k, memory);
    } else {
      size_t count = 0;
      for (int token = 0; token < vocabulary; ++token) {
        memory[count] = candidate(logits, token);
        count += z(memory[count]) > kNegligible ? 1 : 0;
      }
      kept = {memory, count};
    }
    if (settings_.min_p > 0) {
      kept = keep_if(kept, [&](const Candidate& c) { return std::exp(z(c)) >= settings_.min_p; });
    }
    Candidate winner = luckiest(kept);
    if (settings_.top_p >= 1) return winner.token;

    const double limit = static_cast<double>(settings_.top_p) * static_cast<double>(mass(kept));
    while (winner.token != first_.token) {
      kept = keep_if(kept, [&](const Candidate& c) { return kBefore(c, winner); });
      if (static_cast<double>(mass(kept)) < limit) break;
      winner = luckiest(kept);
    }
    return winner.token;
  }

  // All that the filters keep. Only logprobs of the filtered logits need this, and its sort.
  std::span<Candidate> kept(const float* logits, int vocabulary, Candidate* memory) const {
    const bool has_top_k = settings_.top_k > 0 && settings_.top_k < vocabulary;
    std::span kept = first_tokens(kernels_, logits, vocabulary,
                                  has_top_k ? settings_.top_k : vocabulary, memory);
    kept = keep_if(kept, [&](const Candidate& c) { return std::exp(z(c)) >= settings_.min_p; });
    if (settings_.top_p >= 1) return kept;
    std::sort(kept.begin(), kept.end(), kBefore);
    const double limit = static_cast<double>(settings_.top_p) * static_cast<double>(mass(kept));
    size_t count = 0;
    for (uint64_t before = 0; count < kept.size() && static_cast<double>(before) < limit; ++count) {
      before += mass(kept.subspan(count, 1));
    }
    return kept.first(count);
  }

 private:
  float z(const Candidate& c) const {
    return c.logit == first_.logit ? 0 : (c.logit - first_.logit) / settings_.temperature;
  }

  uint64_t mass(std::span<const Candidate> candidates) const {
    uint64_t total = 0;
    for (const Candidate& c : candidates) total += static_cast<int64_t>(std::exp(z(c)) * kMassOne);
    return total;
  }

  // The largest z + noise.
  Candidate luckiest(std::span<const Candidate> candidates) const {
    const uint64_t stream = keyed_bits(settings_.key, position_);
    Candidate winner = first_;
    float best = gumbel_noise(settings_.key, position_, first_.token);
    for (const Candidate& c : candidates) {
      // The noise of a uniform u is under −log(1 − u), which u's leading ones bound. That spares
      // nearly every token its two logarithms.
      const auto ones = static_cast<float>(std::countl_one(keyed_bits(stream, c.token)));
      if (z(c) + (ones + 2) * std::numbers::ln2_v<float> < best) continue;
      const float value = z(c) + gumbel_noise(settings_.key, position_, c.token);
      if (value > best || (value == best && c.token < winner.token)) {
        winner = c;
        best = value;
      }
    }
    return winner;
  }

  const Kernels& kernels_;
  const SamplerSettings& settings_;
  int position_;
  Candidate first_;
};

void score_row(const Kernels& kernels, const float* logits, int vocabulary, int token,
               int top_count, const int32_t* listed, bool as_logits, TokenScore& score) {
  const float peak = candidate(logits, kernels.argmax(logits, vocabulary)).logit;
  const double log_total = std::log(kernels.sum_exp(logits, vocabulary, peak));
  const auto logprob = [&](const Candidate& c) {
    const double gap = c.logit == peak ? 0 : double{c.logit} - peak;  // The peak may be infinite.
    return TokenLogprob{c.token, as_logits ? c.logit : static_cast<float>(gap - log_total)};
  };
  const Candidate actual = candidate(logits, token);
  score.actual = logprob(actual);
  score.rank = 1 + static_cast<int32_t>(std::count_if(logits, logits + vocabulary,
                                                      [&](float x) { return x > actual.logit; }));
  score.top_count = std::min({top_count, vocabulary, kMaxTopLogprobs});
  if (listed != nullptr) {
    for (int i = 0; i < score.top_count; ++i) score.top[i] = logprob(candidate(logits, listed[i]));
    return;
  }
  std::array<Candidate, kMaxTopLogprobs> memory;
  const std::span top = first_tokens(kernels, logits, vocabulary, score.top_count, memory.data());
  std::sort_heap(top.begin(), top.end(), kBefore);
  std::transform(top.begin(), top.end(), score.top, logprob);
}

}  // namespace

void sample(const Context& context, const SampleArgs& args) {
  const int vocabulary = args.logits.cols;
  auto scope = context.scratch.scope();
  const PerThread<Candidate> memory(context, scope, vocabulary);
  if (context.scratch.measuring()) return;
  const Batch& batch = *args.batch;
  context.pool.run(batch.shape.samples, [&](int i, int thread) {
    const RowInfo& row = batch.rows[batch.sample_rows[i]];
    if (row.slot == kPaddingSlot) return;
    const SamplerSettings& settings = batch.slots.settings[row.slot];
    const float* logits = args.logits.row<float>(i);
    int token = context.kernels.argmax(logits, vocabulary);
    if (settings.temperature > 0) {
      token = Draw(context.kernels, settings, row.position + 1, candidate(logits, token))
                  .from(logits, vocabulary, memory[thread]);
    }
    batch.slots.token(row.slot, row.position + 1) = token;
    args.tokens[i] = std::all_of(logits, logits + vocabulary, is_sound) ? token : kUnsoundDraw;
  });
}

void filter(const Context& context, const FilterArgs& args) {
  const int vocabulary = args.logits.cols;
  auto scope = context.scratch.scope();
  const PerThread<Candidate> memory(context, scope, vocabulary);
  if (context.scratch.measuring()) return;
  const Batch& batch = *args.batch;
  context.pool.run(batch.shape.samples, [&](int i, int thread) {
    const RowInfo& row = batch.rows[batch.sample_rows[i]];
    if (row.slot == kPaddingSlot || batch.slots.settings[row.slot].temperature == 0) return;
    const SamplerSettings& settings = batch.slots.settings[row.slot];
    auto* logits = args.logits.row<float>(i);
    const Draw draw(context.kernels, settings, 0,
                    candidate(logits, context.kernels.argmax(logits, vocabulary)));
    const std::span kept = draw.kept(logits, vocabulary, memory[thread]);
    std::fill_n(logits, vocabulary, -INFINITY);
    for (const Candidate& c : kept) logits[c.token] = c.logit / settings.temperature;
  });
}

void score(const Context& context, const ScoreArgs& args) {
  if (context.scratch.measuring()) return;
  const Batch& batch = *args.batch;
  const bool prompt = args.first_prompt_row >= 0;
  context.pool.run(args.logits.rows, [&](int i, int /*thread*/) {
    const RowInfo& row = batch.rows[prompt ? args.first_prompt_row + i : batch.sample_rows[i]];
    if (row.slot == kPaddingSlot) return;
    const SamplerSettings& settings = batch.slots.settings[row.slot];
    const int top_count = prompt ? settings.prompt_logprobs : settings.logprobs;
    if (top_count == kNoLogprobs) return;
    score_row(context.kernels, args.logits.row<float>(i), args.logits.cols,
              batch.slots.token(row.slot, row.position + 1), top_count,
              !prompt && settings.lists != 0 ? settings.listed : nullptr, args.as_logits,
              args.scores[i]);
  });
}

}  // namespace plait::cpu
