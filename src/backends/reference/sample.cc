#include "backends/reference/ops.h"
#include "backends/reference/ranking.h"

namespace plait::reference {
namespace {

int draw(const Ranking& ranking, const SamplerSettings& settings, int position) {
  const std::vector<int>& order = ranking.order();
  if (settings.temperature == 0) return order[0];
  const auto z = [&](int token) { return ranking.gap(token) / settings.temperature; };
  const auto mass = [&](int token) { return static_cast<uint64_t>(std::exp(z(token)) * kMassOne); };

  // Each filter keeps a prefix of what the one before it kept.
  size_t kept = 1;
  while (kept < order.size() && std::exp(z(order[kept])) >= settings.min_p) ++kept;
  if (settings.top_k > 0) kept = std::min<size_t>(kept, settings.top_k);
  if (settings.top_p < 1) {
    uint64_t total = 0;
    for (size_t i = 0; i < kept; ++i) total += mass(order[i]);
    const double limit = settings.top_p * static_cast<double>(total);
    size_t nucleus = 1;
    uint64_t before = mass(order[0]);
    while (nucleus < kept && static_cast<double>(before) < limit) before += mass(order[nucleus++]);
    kept = nucleus;
  }

  const auto merit = [&](int token) {
    return std::pair(z(token) + gumbel_noise(settings.key, position, token), -token);
  };
  return std::ranges::max(std::span(order).first(kept), {}, merit);
}

}  // namespace

void sample(const SampleArgs& args) {
  const Batch& batch = *args.batch;
  for_each_index(batch.shape.samples, [&](int i) {
    const RowInfo& row = batch.rows[batch.sample_rows[i]];
    if (row.slot == kPaddingSlot) return;
    const int position = row.position + 1;
    args.tokens[i] = batch.slots.token(row.slot, position) =
        draw(Ranking(read_row(args.logits, i)), batch.slots.settings[row.slot], position);
  });
}

void score(const ScoreArgs& args) {
  const Batch& batch = *args.batch;
  const bool prompt = args.first_prompt_row >= 0;
  for_each_index(args.logits.rows, [&](int i) {
    const RowInfo& row = batch.rows[prompt ? args.first_prompt_row + i : batch.sample_rows[i]];
    if (row.slot == kPaddingSlot) return;
    const SamplerSettings& settings = batch.slots.settings[row.slot];
    const int wanted = prompt ? settings.prompt_logprobs : settings.logprobs;
    if (wanted == kNoLogprobs) return;

    const Ranking ranking(read_row(args.logits, i));
    const double log_total = std::log(ranking.exp_sum(args.logits.cols));
    const auto entry = [&](int token) {
      return TokenLogprob{token, static_cast<float>(ranking.gap(token) - log_total)};
    };
    const int actual = batch.slots.token(row.slot, row.position + 1);
    TokenScore& result = args.scores[i];
    result.actual = entry(actual);
    result.rank = 1;
    for (const int token : ranking.order()) {
      if (ranking.logit(token) > ranking.logit(actual)) ++result.rank;
    }
    result.top_count = std::min(wanted, args.logits.cols);
    for (int j = 0; j < result.top_count; ++j) result.top[j] = entry(ranking.order()[j]);
  });
}

}  // namespace plait::reference
