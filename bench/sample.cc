// Drawing and scoring tokens, from Qwen3.6's vocabulary. The logits are nearly flat, which is the
// worst case for settings without a top_k: no token can be ruled out early.
#include <string>
#include <vector>

#include "harness.h"
#include "step.h"

namespace plait::bench {
namespace {

constexpr int kVocabulary = 248320;

struct Setting {
  std::string name;
  SamplerSettings settings;
};

// The logits are not rotated: a step finds them in the cache, as far as they fit.
void time_rows(Case& c, int rows, const SamplerSettings& settings, bool scoring) {
  const Step step(c, {{.unit_bytes = 4}}, {.seqs = rows, .min_start = 100, .max_start = 100},
                  settings);
  const Tensor logits = c.random(rows, kVocabulary, DType::kF32);
  auto* tokens = c.upload(std::vector<int32_t>(rows));
  auto* scores = c.upload(std::vector<TokenScore>(rows));
  const bool reads = !scoring || settings.logprobs != kNoLogprobs;
  c.time({.bytes = reads ? 4.0 * rows * kVocabulary : 0}, 1, [&](int) {
    if (scoring) {
      c.backend().score({.batch = step.batch(), .logits = logits, .scores = scores});
    } else {
      c.backend().sample({.batch = step.batch(), .logits = logits, .tokens = tokens});
    }
  });
}

void add_cases(Suite& suite) {
  const std::vector<Setting> draws = {{"greedy", {}},
                                      {"k20-p95", {.temperature = 1, .top_k = 20, .top_p = 0.95F}},
                                      {"k1000", {.temperature = 1, .top_k = 1000}},
                                      {"p95", {.temperature = 1, .top_p = 0.95F}},
                                      {"unfiltered", {.temperature = 1}}};
  const std::vector<Setting> scores = {{"unasked", {}}, {"top20", {.logprobs = 20}}};
  for (const bool scoring : {false, true}) {
    for (const Setting& setting : scoring ? scores : draws) {
      for (const int rows : {1, 32, 256}) {
        suite.add((scoring ? "score/" : "sample/") + setting.name + "/" + std::to_string(rows),
                  [&](Case& c) { time_rows(c, rows, setting.settings, scoring); });
      }
    }
  }
}

const Family kFamily(add_cases);

}  // namespace
}  // namespace plait::bench
