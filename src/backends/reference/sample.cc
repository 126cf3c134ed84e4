#include <map>

#include "backends/reference/ops.h"
#include "backends/reference/ranking.h"

namespace plait::reference {
namespace {

// For a temperature above 0.
std::span<const int> kept_tokens(const Ranking& ranking, const SamplerSettings& settings) {
  const std::vector<int>& order = ranking.order();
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
  return std::span(order).first(kept);
}

int draw(const Ranking& ranking, const SamplerSettings& settings, int position) {
  if (settings.temperature == 0) return ranking.order()[0];
  const auto merit = [&](int token) {
    const double z = ranking.gap(token) / settings.temperature;
    return std::pair(z + gumbel_noise(settings.key, position, token), -token);
  };
  return std::ranges::max(kept_tokens(ranking, settings), {}, merit);
}

}  // namespace

void sample(const SampleArgs& args) {
  const Batch& batch = *args.batch;
  for_each_index(batch.shape.samples, [&](int i) {
    const RowInfo& row = batch.rows[batch.sample_rows[i]];
    if (row.slot == kPaddingSlot) return;
    const int position = row.position + 1;
    const Vector logits = read_row(args.logits, i);
    const int token = draw(Ranking(logits), batch.slots.settings[row.slot], position);
    batch.slots.token(row.slot, position) = token;
    args.tokens[i] = std::ranges::all_of(logits, is_sound) ? token : kUnsoundDraw;
  });
}

void filter(const FilterArgs& args) {
  const Batch& batch = *args.batch;
  for_each_index(batch.shape.samples, [&](int i) {
    const RowInfo& row = batch.rows[batch.sample_rows[i]];
    if (row.slot == kPaddingSlot || batch.slots.settings[row.slot].temperature == 0) return;
    const SamplerSettings& settings = batch.slots.settings[row.slot];
    const Ranking ranking(read_row(args.logits, i));
    Vector out(args.logits.cols, -INFINITY);
    for (const int token : kept_tokens(ranking, settings))
      out[token] = ranking.logit(token) / settings.temperature;
    write_row(args.logits, i, out);
  });
}

void steer(const SteerArgs& args) {
  const Batch& batch = *args.batch;
  for_each_index(batch.shape.samples, [&](int i) {
    const RowInfo& row = batch.rows[batch.sample_rows[i]];
    if (row.slot == kPaddingSlot) return;
    const auto [steering, biases, mask] = args.table[i];
    Vector logits = read_row(args.logits, i);
    for (size_t token = 0; token < logits.size() && steering.mask != MaskKind::kNone; ++token) {
      if ((mask[token / 32] >> token % 32 & 1) == 0) logits[token] = -INFINITY;
    }
    if (steering.mask == MaskKind::kGrammar) write_row(args.logits, i, logits);
    for (int j = 0; j < steering.bias_count; ++j) logits[biases[j].token] += biases[j].bias;
    std::map<int32_t, int> times_generated;
    for (int position = 0; position <= row.position; ++position) {
      times_generated[batch.slots.token(row.slot, position)] +=
          position >= steering.prompt_length ? 1 : 0;
    }
    for (const auto [token, times] : times_generated) {
      double& logit = logits[token];
      logit = logit > 0 ? logit / steering.repetition : logit * steering.repetition;
      logit -= double{steering.frequency} * times + (times > 0 ? steering.presence : 0);
    }
    write_row(args.out, i, logits);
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
      return TokenLogprob{token,
                          static_cast<float>(args.as_logits ? ranking.logit(token)
                                                            : ranking.gap(token) - log_total)};
    };
    const int actual = batch.slots.token(row.slot, row.position + 1);
    TokenScore& result = args.scores[i];
    result.actual = entry(actual);
    result.rank = 1;
    for (const int token : ranking.order()) {
      if (ranking.logit(token) > ranking.logit(actual)) ++result.rank;
    }
    result.top_count = std::min(wanted, args.logits.cols);
    const int32_t* top = !prompt && settings.lists != 0 ? settings.listed : ranking.order().data();
    for (int j = 0; j < result.top_count; ++j) result.top[j] = entry(top[j]);
  });
}

}  // namespace plait::reference
